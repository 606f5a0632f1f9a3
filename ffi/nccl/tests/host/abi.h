/* NCCL's net plugin interface, versions 6 to 12, declared apart from the plugin's own idea of it. */
#ifndef ABI_H
#define ABI_H

#include <stddef.h>
#include <stdint.h>

typedef enum {
    SUCCESS = 0,
    SYSTEM_ERROR = 2,
    INVALID_ARGUMENT = 4,
    INVALID_USAGE = 5,
    REMOTE_ERROR = 6,
} result;

enum { HANDLE_BYTES = 128, MAX_REQUESTS = 32, LOG_WARN = 2, LOG_INFO = 3 };
enum { PTR_HOST = 1, PTR_CUDA = 2, PTR_DMABUF = 4 };

typedef void (*logger)(int level, unsigned long flags, const char *file, int line, const char *format, ...);
typedef struct { int trafficClass; } comm_config;
typedef struct { int ndevs, devs[4]; } members_v9;
typedef struct { int ndevs, devs[8]; } members_v12;

#define PROPERTIES_HEAD char *name, *pciPath; uint64_t guid; int ptrSupport
#define PROPERTIES_PORT int speed, port; float latency; int maxComms, maxRecvs
#define PROPERTIES_V7 PROPERTIES_PORT; int netDeviceType, netDeviceVersion
#define PROPERTIES_V9(members) \
    PROPERTIES_HEAD; int regIsGlobal, forceFlush; PROPERTIES_V7; members vProps; size_t maxP2pBytes, maxCollBytes

typedef struct { PROPERTIES_HEAD; PROPERTIES_PORT; } properties_v6;
typedef struct { PROPERTIES_HEAD; PROPERTIES_V7; } properties_v7;
typedef struct { PROPERTIES_HEAD; int regIsGlobal; PROPERTIES_V7; } properties_v8;
typedef struct { PROPERTIES_V9(members_v9); } properties_v9, properties_v10;
typedef struct { PROPERTIES_V9(members_v9); int maxMultiRequestSize; } properties_v11;
typedef struct { PROPERTIES_V9(members_v12); int maxMultiRequestSize; int16_t railId, planeId; } properties_v12;

#define ARGUMENTS(...) __VA_ARGS__
/* Each argument in parentheses is what that version's call takes beyond the usual. */
#define NET(properties, init_takes, context, config, offload, length, size, profile, profiles)                   \
    const char *name;                                                                                            \
    result (*init) init_takes;                                                                                   \
    result (*devices)(int *count);                                                                               \
    result (*getProperties)(int device, properties *out);                                                        \
    result (*listen)(ARGUMENTS context int device, void *handle, void **comm);                                   \
    result (*connect)(ARGUMENTS context int device, ARGUMENTS config void *handle, void **comm ARGUMENTS offload); \
    result (*accept)(void *listener, void **comm ARGUMENTS offload);                                             \
    result (*regMr)(void *comm, void *data, length bytes, int type, void **memory);                              \
    result (*regMrDmaBuf)(void *comm, void *data, size_t bytes, int type, uint64_t offset, int fd, void **memory); \
    result (*deregMr)(void *comm, void *memory);                                                                 \
    result (*isend)(void *comm, void *data, size bytes, int tag, void *memory, ARGUMENTS profile void **request); \
    result (*irecv)(void *comm, int n, void **data, size *bytes, int *tags, void **memories,                     \
                    ARGUMENTS profiles void **request);                                                          \
    result (*iflush)(void *comm, int n, void **data, int *bytes, void **memories, void **request);               \
    result (*test)(void *request, int *done, int *bytes);                                                        \
    result (*closeSend)(void *comm);                                                                             \
    result (*closeRecv)(void *comm);                                                                             \
    result (*closeListen)(void *comm)
#define NET_OFFLOAD                                              \
    result (*getDeviceMr)(void *comm, void *memory, void **out); \
    result (*irecvConsumed)(void *comm, int n, void *request)
#define NET_V11(properties, members)                                                                           \
    NET(properties, (void **, uint64_t, comm_config *, logger, void *), (void *, ), (), (, void **), size_t, size_t, \
        (void *, ), (void **, ));                                                                              \
    NET_OFFLOAD;                                                                                               \
    result (*makeVDevice)(int *device, members *);                                                             \
    result (*finalize)(void *context);                                                                         \
    result (*setNetAttr)(void *context, void *attributes)

typedef struct { NET(properties_v6, (logger), (), (), (), int, int, (), ()); } net_v6;
typedef struct { NET(properties_v7, (logger), (), (), (, void **), int, int, (), ()); NET_OFFLOAD; } net_v7;
typedef struct { NET(properties_v8, (logger), (), (), (, void **), size_t, int, (), ()); NET_OFFLOAD; } net_v8;
typedef struct {
    NET(properties_v9, (logger), (), (), (, void **), size_t, size_t, (), ());
    NET_OFFLOAD;
    result (*makeVDevice)(int *device, members_v9 *);
} net_v9;
typedef struct {
    NET(properties_v10, (logger, void *), (), (comm_config *, ), (, void **), size_t, size_t, (void *, ), (void **, ));
    NET_OFFLOAD;
    result (*makeVDevice)(int *device, members_v9 *);
} net_v10;
typedef struct { NET_V11(properties_v11, members_v9); } net_v11;
typedef struct { NET_V11(properties_v12, members_v12); } net_v12;

#endif
