/* A test host that loads the plugin as NCCL does, and drives it between two processes. */
#ifndef HOST_H
#define HOST_H

#include <stdbool.h>

#include "abi.h"

enum { MAX_GROUP = 8 };

/* plugin.c: the calls of whichever version was loaded, in the form of the newest. */
extern int version;
/* Those that are the same in every version. */
extern const net_v6 *net;
void load_plugin(void);
void unload_plugin(void);
result net_init(void **context, int traffic_class);
result net_finalize(void *context);
result net_set_attributes(void *context);
/* The struct arrives full of `filling`. What the version lacks is left as zeros. */
result net_properties(int device, properties_v12 *out, int filling);
result net_fuse(int *device, int count, const int *members);
result net_listen(void *context, int device, void *handle, void **comm);
result net_connect(void *context, int device, void *handle, void **comm);
result net_accept(void *listener, void **comm);
result net_register(void *comm, void *data, size_t bytes, int type, void **memory);
result net_isend(void *comm, void *data, size_t bytes, int tag, void *memory, void **request);
result net_irecv(void *comm, int n, void **data, size_t *bytes, int *tags, void **memories, void **request);

/* support.c */
extern int rank, side_channel;
extern const char *running;
/* What most cases use: the first context, and a device that has every rail. */
extern void *context;
extern int device;

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define OK(call) CHECK((call) == SUCCESS)
/* The call must give this code, and log a warning with these words. */
#define REFUSED(code, words, call) (forget_log(), CHECK((call) == (code)), CHECK(was_logged(LOG_WARN, words)))

_Noreturn void fail(const char *file, int line, const char *what);
void log_line(int level, unsigned long flags, const char *file, int line, const char *format, ...);
void forget_log(void);
bool was_logged(int level, const char *words);
/* `full`, or less on a slow machine. */
size_t scaled(size_t full, size_t least);
bool has_setting(const char *name, const char *value);

/* These block outside the plugin, as NCCL's own channel does. */
void tell(const void *data, size_t bytes);
void hear(void *data, size_t bytes);
void meet(void);

/* Registered host memory, with guards around it, and unmapped when it is freed. */
typedef struct {
    unsigned char *data;
    size_t bytes;
    void *memory;
} buffer;
enum { BLANK = 0xff };
buffer new_buffer(void *comm, size_t bytes);
void free_buffer(void *comm, buffer it);
/* No byte of a pattern is BLANK. */
void fill(unsigned char *data, size_t bytes, unsigned seed);
bool holds(const unsigned char *data, size_t bytes, unsigned seed);
bool is_blank(const unsigned char *data, size_t bytes);

void *await_connect(void *in, int on, void *handle);
void *await_accept(void *listener);
/* A send comm on the rank `sender`, and its receive comm on the other. */
void *open_comm(void *in, int on, int sender);
void close_comm(void *comm, int sender);
/* Tries again until the send is taken. */
void *post_send(void *comm, buffer from, size_t bytes, int tag);
void *post_receive(void *comm, buffer into, int tag);
/* Tests until the request is done or has failed. */
result await(void *request, int *sizes);
/* This rank's half of one checked message. */
void pass_message(void *comm, bool sends, size_t bytes, unsigned seed);

/* The cases. Both ranks run each. */
void properties_case(void), virtual_devices_case(void), reloading_case(void);
void connecting_case(void), one_thread_case(void), many_comms_case(void), closing_case(void);
void sizes_case(void), depth_case(void), tags_case(void), lines_case(void), registrations_case(void);
void threads_case(void), absence_case(void), gpu_case(void), label_case(void);
void bad_arguments_case(void), bad_handles_case(void), oversize_case(void), death_case(void), rail_case(void);

#endif
