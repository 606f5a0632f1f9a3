/* A stand-in for CUDA's driver API. See README.md. */
#include "device.h"

enum {
    SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201, NOT_READY = 600, ILLEGAL_ADDRESS = 700, NOT_SUPPORTED = 801,
};
enum { DEVICES = 3, RELAXED = 2 };

struct context { int device; bool is_retained; };
struct stream { struct context *context; uint64_t failed_copy; };
struct event { struct context *context; struct stream *stream; uint64_t copy; };

static bool is_initialized;
static struct context contexts[DEVICES] = {{0, false}, {1, false}, {2, false}};
static __thread struct context *stack[8];
static __thread int depth, capture_mode;

static uint64_t thread_state(void) { return (uint64_t)(depth + capture_mode); }

#define STARTED LOCKED; if (!is_initialized) return NOT_INITIALIZED
#define ON_DEVICE(device) STARTED; if (device < 0 || device >= DEVICES) return INVALID_DEVICE
#define IN_CONTEXT STARTED; if (depth == 0) return INVALID_CONTEXT
#define CURRENT stack[depth - 1]

int cuInit(unsigned flags) {
    LOCKED;
    if (flags) return INVALID_VALUE;
    is_initialized = true;
    return SUCCESS;
}

int cuGetErrorString(int error, const char **text) {
    *text = error == OUT_OF_MEMORY     ? "out of memory"
            : error == ILLEGAL_ADDRESS ? "an illegal memory access was encountered"
                                       : NULL;
    return *text ? SUCCESS : INVALID_VALUE;
}

int cuDeviceGetCount(int *count) { STARTED; *count = DEVICES; return SUCCESS; }

int cuDeviceGet(int *device, int ordinal) { ON_DEVICE(ordinal); *device = ordinal; return SUCCESS; }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    ON_DEVICE(device);
    switch (attribute) {
    case 117: *value = device != 1; return SUCCESS;           /* FLUSH_WRITES_OPTIONS */
    case 118: *value = device == 2 ? 100 : 0; return SUCCESS; /* WRITES_ORDERING */
    case 124: *value = device != 1; return SUCCESS;           /* DMA_BUF_SUPPORTED */
    default: return INVALID_VALUE;
    }
}

int cuDeviceGetPCIBusId(char *text, int len, int device) {
    ON_DEVICE(device);
    snprintf(text, (size_t)len, "FFFE:C%d:00.0", device);
    return SUCCESS;
}

int cuDevicePrimaryCtxRetain(struct context **context, int device) {
    ON_DEVICE(device);
    (*context = &contexts[device])->is_retained = true;
    return SUCCESS;
}

int cuCtxPushCurrent_v2(struct context *context) {
    STARTED;
    if (!context || !context->is_retained) return INVALID_CONTEXT;
    require(depth < 8, "contexts were pushed and not popped");
    stack[depth++] = context;
    return SUCCESS;
}

int cuCtxPopCurrent_v2(struct context **context) {
    IN_CONTEXT;
    if (context) *context = CURRENT;
    depth--;
    return SUCCESS;
}

int cuCtxSetCurrent(struct context *context) {
    STARTED;
    depth -= depth > 0;
    return context ? cuCtxPushCurrent_v2(context) : SUCCESS;
}

int cuThreadExchangeStreamCaptureMode(int *mode) {
    int old = capture_mode;
    capture_mode = *mode;
    *mode = old;
    return SUCCESS;
}

int cuPointerGetAttributes(unsigned count, const int *names, void **values, char *address) {
    STARTED;
    struct allocation *found = allocation_at(address);
    for (unsigned index = 0; index < count; index++) {
        void *value = values[index];
        switch (names[index]) {
        case 1: *(void **)value = found ? &contexts[found->device] : NULL; break;
        case 2: *(unsigned *)value = found ? 2 : pin_at(address, 1) != NULL; break;
        case 6: *(unsigned *)value = found && found->syncs; break;
        case 7: *(uint64_t *)value = found ? found->id : 0; break;
        case 8: *(unsigned *)value = found && found->is_managed; break;
        case 9: *(int *)value = found ? found->device : -2; break;
        default: return INVALID_VALUE;
        }
    }
    return SUCCESS;
}

int cuPointerSetAttribute(const unsigned *value, int name, char *address) {
    IN_CONTEXT;
    struct allocation *found = allocation_at(address);
    if (!found || name != 6) return INVALID_VALUE;
    found->syncs = *value;
    return SUCCESS;
}

int cuMemGetAddressRange_v2(char **start, size_t *len, char *address) {
    IN_CONTEXT;
    struct allocation *found = allocation_at(address);
    if (!found) return INVALID_VALUE;
    *start = found->address;
    *len = found->len;
    return SUCCESS;
}

int cuMemAlloc_v2(char **address, size_t len) {
    IN_CONTEXT;
    if (len == 0) return INVALID_VALUE;
    struct allocation *made = allocate(CURRENT->device, len);
    if (made) *address = made->address;
    return made ? SUCCESS : OUT_OF_MEMORY;
}

int cuMemAllocManaged(char **address, size_t len, unsigned flags) {
    LOCKED;
    int status = flags == 1 ? cuMemAlloc_v2(address, len) : INVALID_VALUE;
    if (status == SUCCESS) allocation_at(*address)->is_managed = true;
    return status;
}

int cuMemFree_v2(char *address) { IN_CONTEXT; return release(address) ? SUCCESS : INVALID_VALUE; }

int cuMemHostRegister_v2(char *host, size_t len, unsigned flags) {
    IN_CONTEXT;
    if (flags > 1 || len == 0 || pin_at(host, 1)) return INVALID_VALUE;
    pin(host, host, len);
    return SUCCESS;
}

int cuMemHostUnregister(char *host) { IN_CONTEXT; return unpin(host) ? SUCCESS : INVALID_VALUE; }

int cuMemGetHandleForAddressRange(int *file, char *address, size_t len, int type, uint64_t flags) {
    IN_CONTEXT;
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    struct allocation *found = allocation_at(address);
    if (!found) found = allocation_at(address + SKEW);
    if (!found || type != 1 || (uintptr_t)address % page || len % page ||
        !within(address, len, found->address - SKEW, span(found->len)))
        return INVALID_VALUE;
    if (found->device == 1 || found->is_managed || flags) return NOT_SUPPORTED;
    *file = make_dma_buf(found->backing + (address - found->address), len);
    return SUCCESS;
}

int cuFlushGPUDirectRDMAWrites(int target, int scope) {
    IN_CONTEXT;
    if (target != 0 || (scope != 100 && scope != 200)) return INVALID_VALUE;
    if (CURRENT->device == 1) return NOT_SUPPORTED;
    counts[FLUSHES]++;
    return SUCCESS;
}

int cuStreamCreate(struct stream **stream, unsigned flags) {
    IN_CONTEXT;
    require(flags == 1, "a blocking stream would wait for the program's kernels");
    *stream = calloc(1, sizeof **stream);
    (*stream)->context = CURRENT;
    return SUCCESS;
}

static void note_failure(const struct copy *copy) {
    if (copy->fails) ((struct stream *)copy->queue)->failed_copy = copy->number;
}

static void require_own(struct stream *stream) {
    require(stream, "the default stream would wait for the program's kernels");
    require(stream->context == CURRENT, "a stream was used in another context");
}

static bool poll_stream(struct stream *stream, uint64_t last, bool waits) {
    require(capture_mode == RELAXED, "a query or a wait would spoil the program's graph capture");
    return advance(stream, last, waits, note_failure);
}

int cuStreamSynchronize(struct stream *stream) {
    IN_CONTEXT;
    require_own(stream);
    uint64_t failed = stream->failed_copy;
    poll_stream(stream, UINT64_MAX, true);
    return stream->failed_copy == failed ? SUCCESS : ILLEGAL_ADDRESS;
}

int cuStreamDestroy_v2(struct stream *stream) {
    IN_CONTEXT;
    require(advance(stream, UINT64_MAX, false, note_failure), "a busy stream was destroyed");
    free(stream);
    return SUCCESS;
}

int cuMemcpyAsync(char *target, const char *source, size_t len, struct stream *stream) {
    IN_CONTEXT;
    require_own(stream);
    start_copy(target, source, len, stream);
    if (!pin_at(target, len) && !pin_at(source, len)) {
        /* Only what goes through pinned memory counts as staged. */
        counts[BYTES_COPIED] -= len;
        return SUCCESS;
    }
    struct allocation *found = allocation_at(source);
    require(!found || found->syncs, "without SYNC_MEMOPS, a copy could overtake cudaMemcpy");
    return SUCCESS;
}

int cuMemsetD8Async(char *target, unsigned char value, size_t len, struct stream *stream) {
    IN_CONTEXT;
    require_own(stream);
    memset(resolve(target, len), value, len);
    return SUCCESS;
}

int cuMemcpyHtoD_v2(char *target, const char *source, size_t len) {
    IN_CONTEXT;
    if (!allocation_at(target)) return INVALID_VALUE;
    copy_now(target, source, len);
    return SUCCESS;
}

int cuMemcpyDtoH_v2(char *target, const char *source, size_t len) {
    IN_CONTEXT;
    if (!allocation_at(source)) return INVALID_VALUE;
    copy_now(target, source, len);
    return SUCCESS;
}

int cuEventCreate(struct event **event, unsigned flags) {
    IN_CONTEXT;
    if (flags > 3) return INVALID_VALUE;
    *event = calloc(1, sizeof **event);
    (*event)->context = CURRENT;
    return SUCCESS;
}

int cuEventRecord(struct event *event, struct stream *stream) {
    IN_CONTEXT;
    require_own(stream);
    require(event->context == CURRENT, "an event was recorded in another context");
    *event = (struct event){CURRENT, stream, 0};
    for (struct copy *copy = copies; copy; copy = copy->next)
        if (copy->queue == stream) event->copy = copy->number;
    return SUCCESS;
}

static int poll_event(struct event *event, bool waits) {
    IN_CONTEXT;
    if (event->copy == 0) return SUCCESS;
    if (!poll_stream(event->stream, event->copy, waits)) return NOT_READY;
    return event->stream->failed_copy == event->copy ? ILLEGAL_ADDRESS : SUCCESS;
}

int cuEventQuery(struct event *event) { return poll_event(event, false); }

int cuEventSynchronize(struct event *event) { return poll_event(event, true); }

int cuEventDestroy_v2(struct event *event) { IN_CONTEXT; free(event); return SUCCESS; }
