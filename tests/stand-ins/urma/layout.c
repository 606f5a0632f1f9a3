// The sizes and offsets that were measured on each release, for x86-64 and aarch64.
#include "abi.h"

#define SIZE(type, bytes) _Static_assert(sizeof(struct type) == (bytes), "size of " #type)
#define AT(type, field, offset) _Static_assert(offsetof(struct type, field) == (offset), #type "." #field)
#define BY_RELEASE(v25_12_0, b081, newest) \
    (RELEASE == RELEASE_00cc16f1 ? (newest) : RELEASE == RELEASE_b081 ? (b081) : (v25_12_0))

#if defined(__x86_64__)
#define LONGER_MUTEX 0
#elif defined(__aarch64__)
#define LONGER_MUTEX 8
#else
#error "URMA's layouts are known for x86-64 and aarch64 only"
#endif

SIZE(eid, 16);

SIZE(eid_info, 24);
AT(eid_info, index, 16);

SIZE(device_head, 4184);
AT(device_head, path, 64);
AT(device_head, type, 4160);

SIZE(device_cap, BY_RELEASE(176, 296, 304));
AT(device_cap, max_jetty, 16);
AT(device_cap, max_jfc_depth, 28);
AT(device_cap, max_jfs_depth, 32);
AT(device_cap, max_jfr_depth, 36);
AT(device_cap, max_inline, 40);
AT(device_cap, max_jfs_sge, 44);
AT(device_cap, max_jfr_sge, 52);
AT(device_cap, max_msg_size, 56);
AT(device_cap, max_read_size, 64);
AT(device_cap, max_cas_size, 72);
AT(device_cap, max_fadd_size, 80);
AT(device_cap, atomics, 100);
AT(device_cap, modes, 104);
AT(device_cap, ceq_count, BY_RELEASE(112, 108, 112));
AT(device_cap, max_eids, BY_RELEASE(120, 116, 120));
AT(device_cap, page_sizes, BY_RELEASE(128, 120, 128));
AT(device_cap, rm_orders, BY_RELEASE(148, 140, 148));
AT(device_cap, rm_tps, BY_RELEASE(156, 148, 156));
AT(device_cap, tp_feature, BY_RELEASE(168, 160, 168));
#if RELEASE >= RELEASE_b081
AT(device_cap, priorities, BY_RELEASE(0, 164, 172));
#endif

SIZE(device_attr, BY_RELEASE(368, 488, 496));
AT(device_attr, cap, 16);
AT(device_attr, port_count, BY_RELEASE(192, 312, 320));
AT(device_attr, ports, BY_RELEASE(196, 316, 324));

SIZE(port_attr, 20);
AT(port_attr, state, 4);
AT(port_attr, speed, 12);

SIZE(context_head, 104 + LONGER_MUTEX);
AT(context_head, async_fd, 20);
AT(context_head, eid, 64 + LONGER_MUTEX);
AT(context_head, uasid, 84 + LONGER_MUTEX);

SIZE(object_id, 24);
AT(object_id, uasid, 16);
AT(object_id, id, 20);

SIZE(jfce_head, 24);
AT(jfce_head, fd, 8);

SIZE(jfc_cfg, 32);
AT(jfc_cfg, ceq, 8);
AT(jfc_cfg, jfce, 16);
AT(jfc_cfg, user, 24);

AT(jfc_head, id, 8);
AT(jfc_head, cfg, 32);

SIZE(jfr_cfg, 48);
AT(jfr_cfg, depth, 4);
AT(jfr_cfg, mode, 12);
AT(jfr_cfg, max_sge, 16);
AT(jfr_cfg, min_rnr_timer, 17);
AT(jfr_cfg, jfc, 24);
AT(jfr_cfg, token, 32);

AT(jfr_head, id, 8);
AT(jfr_head, cfg, 32);

SIZE(jfs_cfg, 40);
AT(jfs_cfg, mode, 8);
AT(jfs_cfg, priority, 12);
AT(jfs_cfg, max_rsge, 14);
AT(jfs_cfg, max_inline, 16);
AT(jfs_cfg, rnr_retry, 20);
AT(jfs_cfg, err_timeout, 21);
AT(jfs_cfg, jfc, 24);

SIZE(jetty_cfg, 80);
AT(jetty_cfg, send, 8);
AT(jetty_cfg, jfr, 48);
AT(jetty_cfg, receive_jfc, 56);
AT(jetty_cfg, group, 64);

AT(jetty_head, id, 8);
AT(jetty_head, bound, 32);
AT(jetty_head, cfg, 40);

SIZE(queue_attr, 12);
AT(queue_attr, state, 8);

SIZE(remote_jetty, BY_RELEASE(48, 72, 48));
AT(remote_jetty, mode, 24);
AT(remote_jetty, type, 32);
AT(remote_jetty, flag, BY_RELEASE(36, 40, 36));
AT(remote_jetty, tp_type, BY_RELEASE(40, 64, 40));

SIZE(target_head, BY_RELEASE(64, 88, 64));
AT(target_head, id, 8);
AT(target_head, mode, 40);
AT(target_head, type, 48);
AT(target_head, flag, BY_RELEASE(52, 56, 52));
AT(target_head, tp_type, BY_RELEASE(60, 84, 60));

SIZE(descriptor, 48);
AT(descriptor, length, 32);
AT(descriptor, flag, 40);
AT(descriptor, token_id, 44);
AT(descriptor, uasid, 16);
AT(descriptor, address, 20);

SIZE(segment_cfg, 48);
AT(segment_cfg, token_id, 16);
AT(segment_cfg, token, 24);
AT(segment_cfg, flag, 28);

SIZE(segment_head, 88);
AT(segment_head, context, 64);

SIZE(sge, 32);
AT(sge, length, 8);
AT(sge, segment, 16);

SIZE(send_wr, 80);
AT(send_wr, flag, 4);
AT(send_wr, target, 8);
AT(send_wr, user, 16);
AT(send_wr, rw, 24);
AT(send_wr, next, 72);
AT(send_wr, rw.destination, 24 + 16);
AT(send_wr, rw.immediate, 24 + 40);
AT(send_wr, send.immediate, 24 + 24);
AT(send_wr, atomic.word, 24 + 0);
AT(send_wr, atomic.result, 24 + 8);
AT(send_wr, atomic.operand, 24 + 16);
AT(send_wr, atomic.swap, 24 + 24);

SIZE(receive_wr, 32);
AT(receive_wr, user, 16);
AT(receive_wr, next, 24);

SIZE(completion, 80);
AT(completion, user, 8);
AT(completion, opcode, 16);
AT(completion, flag, 20);
AT(completion, length, 24);
AT(completion, local_id, 28);
AT(completion, remote_id, 32);
AT(completion, immediate, 56);
AT(completion, jetty, 72);

SIZE(async_event, 32);
AT(async_event, element, 8);
AT(async_event, type, 16);

SIZE(control, 16);
AT(control, length, 8);
AT(control, opcode, 12);
