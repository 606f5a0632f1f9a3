// What a caller of liburma sees. layout.c holds these types to the measured layouts.
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define RELEASE_lts_24_12 1
#define RELEASE_v25_12_0 2
#define RELEASE_b081 3
#define RELEASE_00cc16f1 4
#define PASTE(a, b) a##b
#define RELEASE_NUMBER(name) PASTE(RELEASE_, name)
#define RELEASE RELEASE_NUMBER(URMA_RELEASE)
#if RELEASE == 0
#error "pass -DURMA_RELEASE= one of v25_12_0, b081, 00cc16f1 and lts_24_12"
#endif

enum { FAIL = 4096 };
enum { MODE_RM = 1, MODE_RC = 2, MODE_UM = 4 };
enum { TP_RTP, TP_CTP };
enum { ORDER_DEFAULT, ORDER_TARGET, ORDER_INITIATOR, ORDER_LOWER_LAYER, ORDER_NONE };
enum { PLACE_ANY, PLACE_RELAXED, PLACE_STRONG };
enum { TOKEN_NONE, TOKEN_PLAIN };
enum { TARGET_JETTY = 1 };
enum { ACCESS_LOCAL_ONLY = 1, ACCESS_READ = 2, ACCESS_WRITE = 4, ACCESS_ATOMIC = 8 };
enum { JETTY_RESET, JETTY_READY, JETTY_SUSPENDED, JETTY_ERROR };
enum { JFR_READY = 1, JFR_ERROR };
enum { MODIFY_STATE = 2 };
enum { PORT_DOWN = 1, PORT_ACTIVE = 4 };
enum { OP_WRITE, OP_WRITE_IMM, OP_READ = 16, OP_CAS = 32, OP_FADD = 34, OP_SEND = 64, OP_SEND_IMM };
enum { OP_WRITE_NOTIFY = 2, OP_SEND_INVALIDATE = 66, OP_NOP = 81 };
enum { GOT_SEND, GOT_SEND_IMM, GOT_WRITE_IMM = 3 };
enum { CR_IS_RECEIVE = 1, CR_OF_JETTY = 2 };
enum {
    CR_SUCCESS,
    CR_LOCAL_LENGTH = 2,
    CR_LOCAL_ACCESS = 4,
    CR_REMOTE_UNSUPPORTED = 6,
    CR_REMOTE_ACCESS = 8,
    CR_ACK_TIMEOUT,
    CR_RNR_EXCEEDED,
    CR_FLUSHED,
    CR_SUSPEND_DONE,
    CR_FLUSH_DONE,
    CR_UNHANDLED,
};
enum {
    EVENT_JFC_ERROR,
    EVENT_JFR_ERROR = 2,
    EVENT_JETTY_ERROR = 4,
    EVENT_PORT_ACTIVE = 7,
    EVENT_PORT_DOWN,
    EVENT_DEVICE_FATAL,
    EVENT_EID_CHANGE,
    EVENT_RESET,
};

// Sixteen opaque bytes to the caller. Here they say where the owner's card is.
struct eid {
    _Alignas(8) uint8_t prefix[3];
    uint8_t device;
    int32_t pid, card_fd;
    uint32_t nonce;
};

struct eid_info {
    struct eid eid;
    uint32_t index;
};

struct device_head {
    char name[64], path[4096];
    int32_t type;
    void *library[2];
};

struct device_cap {
    uint32_t feature, max_jfc, max_jfs, max_jfr, max_jetty, max_groups, max_in_group;
    uint32_t max_jfc_depth, max_jfs_depth, max_jfr_depth, max_inline, max_jfs_sge, max_jfs_rsge, max_jfr_sge;
    uint64_t max_msg_size;
    uint32_t max_read_size, max_write_size, max_cas_size, max_swap_size, max_fadd_size, max_other_atomics[4];
    uint32_t atomics;
    uint16_t modes;
#if RELEASE != RELEASE_b081
    uint16_t unused;
#endif
    uint16_t congestion_control;
    uint32_t ceq_count, max_tp_in_group, max_eids;
    uint64_t page_sizes;
    uint32_t other_limits[3], rm_orders, rc_orders, rm_tps, rc_tps, um_tps, tp_feature;
#if RELEASE >= RELEASE_b081
    struct {
        uint32_t service_level, tps;
    } priorities[16];
#endif
};

struct device_attr {
    uint8_t guid[16];
    struct device_cap cap;
    uint8_t port_count;
    struct port_attr {
        uint32_t max_mtu, state, width, speed, mtu;
    } ports[8];
    uint32_t reserved_jetty_ids[2];
};

struct context_head {
    struct device *device;
    void *operations;
    int device_fd, async_fd;
    pthread_mutex_t unused;
    struct eid eid;
    uint32_t eid_index, uasid;
    uint64_t references;
    uint32_t aggregation;
};

struct object_id {
    struct eid eid;
    uint32_t uasid, id;
};

struct jfce_head {
    struct context *context;
    int fd;
    uint64_t references;
};

struct jfc_cfg {
    uint32_t depth, flag, ceq;
    struct jfce *jfce;
    uint64_t user;
};

struct jfc_head {
    struct context *context;
    struct object_id id;
    struct jfc_cfg cfg;
    uint64_t library[24];
};

struct jfr_cfg {
    uint32_t id, depth;
    uint32_t token_policy : 3, tag_matching : 1, lock_free : 1, order : 8, other_flags : 19;
    uint32_t mode;
    uint8_t max_sge, min_rnr_timer;
    struct jfc *jfc;
    uint32_t token;
    uint64_t user;
};

struct jfr_head {
    struct context *context;
    struct object_id id;
    struct jfr_cfg cfg;
    uint64_t library[24];
};

struct jfs_cfg {
    uint32_t depth;
    uint32_t lock_free : 1, error_suspend : 1, unordered_completions : 1, order : 8, multi_path : 1, other_flags : 20;
    uint32_t mode;
    uint8_t priority, max_sge, max_rsge;
    uint32_t max_inline;
    uint8_t rnr_retry, err_timeout;
    struct jfc *jfc;
    uint64_t user;
};

struct jetty_cfg {
    uint32_t id;
    uint32_t share_jfr : 1, other_flags : 31;
    struct jfs_cfg send;
    struct jfr *jfr;
    struct jfc *receive_jfc;
    void *group;
    uint64_t user;
};

struct jetty_head {
    struct context *context;
    struct object_id id;
    struct target *bound;
    struct jetty_cfg cfg;
    uint64_t library[29];
};

// Changes a jetty or a jfr.
struct queue_attr {
    uint32_t mask, threshold, state;
};

struct import_flag {
    uint32_t token_policy : 3, order : 8, share_tp : 1, other_flags : 20;
#if RELEASE == RELEASE_b081
    uint64_t tags[2];
#endif
};

struct remote_jetty {
    struct object_id id;
    uint32_t mode, policy, type;
    struct import_flag flag;
    uint32_t tp_type;
};

struct target_head {
    struct context *context;
    struct object_id id;
    uint64_t handle;
    uint32_t mode, tp_number, type;
    struct import_flag flag;
    uint32_t policy, tp_type;
};

struct segment_flag {
    uint32_t token_policy : 3, cacheable : 1, dsva : 1, access : 6, non_pin : 1, user_iova : 1, own_token_id : 1,
        other_flags : 18;
};

struct descriptor {
    struct eid eid;
    uint32_t uasid;
    uint64_t address __attribute__((packed));
    uint64_t length;
    struct segment_flag flag;
    uint32_t token_id;
};

struct segment_cfg {
    uint64_t address, length;
    void *token_id;
    uint32_t token;
    struct segment_flag flag;
    uint64_t user, iova;
};

struct segment_head {
    struct descriptor descriptor;
    uint64_t user, mapped_at;
    struct context *context;
    void *token_id;
    uint64_t handle;
};

struct sge {
    uint64_t address;
    uint32_t length;
    struct segment *segment;
    void *unimported;
};

struct sge_list {
    struct sge *sges;
    uint32_t count;
};

struct send_flag {
    uint32_t place : 2, completion_order : 1, fence : 1, solicited : 1, signalled : 1, is_inline : 1, other_flags : 25;
};

struct send_wr {
    uint32_t opcode;
    struct send_flag flag;
    struct target *target;
    uint64_t user;
    union {
        struct {
            struct sge_list source, destination;
            uint8_t hint;
            uint64_t immediate;
        } rw;
        struct {
            struct sge_list source;
            uint8_t hint;
            uint64_t immediate;
        } send;
        struct {
            struct sge *word, *result;
            uint64_t operand, swap;
        } atomic;
    };
    struct send_wr *next;
};

struct receive_wr {
    struct sge_list buffers;
    uint64_t user;
    struct receive_wr *next;
};

struct completion {
    uint32_t status;
    uint64_t user;
    uint32_t opcode;
    uint8_t flag;
    uint32_t length, local_id;
    struct object_id remote_id;
    uint64_t immediate;
    uint32_t tp_number;
    void *jetty;
};

// Both halves of urma_user_ctl have this form.
struct control {
    uint64_t address;
    uint32_t length, opcode;
};

struct async_event {
    struct context *context;
    void *element;
    uint32_t type;
    void *library;
};
