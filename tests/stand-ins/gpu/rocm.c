/* A stand-in for ROCR, the runtime under HIP. See README.md. */
#include "device.h"

enum {
    SUCCESS = 0, INVALID_ARGUMENT = 0x1001, INVALID_ALLOCATION = 0x1003, INVALID_AGENT = 0x1004,
    OUT_OF_RESOURCES = 0x1008, NOT_INITIALIZED = 0x100b,
};
/* The agents. Each GPU has three pools, whose handles are ten times its own plus their kind. */
enum { CPU = 1, FIRST_GPU = 2, LAST_GPU = 3 };
enum { GROUP_POOL, FINE_POOL, COARSE_POOL };

typedef struct { uint64_t handle; } handle_t;
typedef int (*visitor_t)(handle_t, void *);

struct pointer_info {
    uint32_t size, type;
    void *agent_base, *host_base;
    size_t len;
    void *user_data;
    handle_t owner;
    uint32_t global_flags;
};

static bool is_initialized;

static uint64_t thread_state(void) { return 0; }

#define STARTED LOCKED; if (!is_initialized) return NOT_INITIALIZED
#define VALUE(signal) ((int64_t *)(uintptr_t)(signal).handle)

int hsa_init(void) { LOCKED; is_initialized = true; return SUCCESS; }

int hsa_status_string(int status, const char **text) {
    if (status != OUT_OF_RESOURCES) return INVALID_ARGUMENT;
    *text = "HSA_STATUS_ERROR_OUT_OF_RESOURCES";
    return SUCCESS;
}

int hsa_system_get_info(int attribute, bool *value) {
    STARTED;
    if (attribute != 0x204) return INVALID_ARGUMENT;
    *value = true;
    return SUCCESS;
}

static int visit_each(uint64_t first, uint64_t last, visitor_t visit, void *data) {
    STARTED;
    int status = SUCCESS;
    for (uint64_t next = first; next <= last && !status; next++) status = visit((handle_t){next}, data);
    return status;
}

int hsa_iterate_agents(visitor_t visit, void *data) { return visit_each(CPU, LAST_GPU, visit, data); }

int hsa_amd_agent_iterate_memory_pools(handle_t agent, visitor_t visit, void *data) {
    return visit_each(agent.handle * 10, agent.handle * 10 + COARSE_POOL, visit, data);
}

int hsa_agent_get_info(handle_t agent, int attribute, uint32_t *value) {
    STARTED;
    if (agent.handle < CPU || agent.handle > LAST_GPU) return INVALID_AGENT;
    switch (attribute) {
    case 17: *value = agent.handle != CPU; return SUCCESS;                       /* DEVICE */
    case 0xa006: *value = (uint32_t)(0xa0 + agent.handle) << 8 | 1; return SUCCESS; /* BDFID */
    case 0xa00f: *value = 0xfffe; return SUCCESS;                                /* DOMAIN */
    default: return INVALID_ARGUMENT;
    }
}

int hsa_amd_memory_pool_get_info(handle_t pool, int attribute, void *value) {
    STARTED;
    uint64_t kind = pool.handle % 10;
    switch (attribute) {
    case 0: *(uint32_t *)value = kind == GROUP_POOL ? 3 : 0; return SUCCESS;
    case 1: *(uint32_t *)value = kind == FINE_POOL ? 2 : 4; return SUCCESS;
    case 5: *(bool *)value = kind != GROUP_POOL; return SUCCESS;
    default: return INVALID_ARGUMENT;
    }
}

int hsa_amd_memory_pool_allocate(handle_t pool, size_t len, uint32_t flags, void **address) {
    STARTED;
    if (len == 0 || flags) return INVALID_ARGUMENT;
    if (pool.handle % 10 == GROUP_POOL) return INVALID_ALLOCATION;
    struct allocation *made = allocate((int)(pool.handle / 10), len);
    if (made) *address = made->address;
    return made ? SUCCESS : OUT_OF_RESOURCES;
}

int hsa_amd_memory_pool_free(void *address) {
    STARTED;
    return release(address) ? SUCCESS : INVALID_ALLOCATION;
}

int hsa_amd_memory_fill(void *address, uint32_t value, size_t count) {
    STARTED;
    if ((uintptr_t)address % 4) return INVALID_ARGUMENT;
    uint32_t *words = (uint32_t *)resolve(address, count * 4);
    for (size_t index = 0; index < count; index++) words[index] = value;
    return SUCCESS;
}

int hsa_memory_copy(void *target, const void *source, size_t len) {
    STARTED;
    copy_now(target, source, len);
    return SUCCESS;
}

int hsa_amd_pointer_info(void *address, struct pointer_info *info, void *allocator, void *count,
                         void *agents) {
    STARTED;
    if (!address || info->size < sizeof *info || allocator || count || agents) return INVALID_ARGUMENT;
    struct allocation *found = allocation_at(address);
    info->type = 0;
    if (found)
        *info = (struct pointer_info){sizeof *info, 1, found->address, NULL, found->len, NULL,
                                      {(uint64_t)found->device}, 4};
    return SUCCESS;
}

int hsa_amd_register_deallocation_callback(void *address, void (*call)(void *, void *), void *data) {
    STARTED;
    struct allocation *found = allocation_at(address);
    if (!found || found->address != address) return INVALID_ALLOCATION;
    found->on_free = call;
    found->on_free_data = data;
    return SUCCESS;
}

int hsa_amd_portable_export_dmabuf(char *address, size_t len, int *file, uint64_t *offset) {
    STARTED;
    struct allocation *found = allocation_at(address);
    if (!found || !within(address, len, found->address, found->len)) return INVALID_ALLOCATION;
    *file = make_dma_buf(found->backing - SKEW, span(found->len));
    *offset = SKEW + (uint64_t)(address - found->address);
    return SUCCESS;
}

int hsa_amd_portable_close_dmabuf(int file) { return close(file) ? INVALID_ARGUMENT : SUCCESS; }

/* The GPU's address for pinned memory need not be the host's, and here it never is. */
int hsa_amd_memory_lock(char *host, size_t len, handle_t *agents, int count, void **mapped) {
    STARTED;
    if (len == 0 || !agents != !count) return INVALID_ARGUMENT;
    *mapped = mmap(NULL, len, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (*mapped == MAP_FAILED) return OUT_OF_RESOURCES;
    pin(host, *mapped, len);
    return SUCCESS;
}

int hsa_amd_memory_unlock(void *host) { STARTED; return unpin(host) ? SUCCESS : INVALID_ARGUMENT; }

int hsa_signal_create(int64_t value, uint32_t count, const handle_t *consumers, handle_t *signal) {
    STARTED;
    if (count && !consumers) return INVALID_ARGUMENT;
    signal->handle = (uintptr_t)malloc(sizeof value);
    *VALUE(*signal) = value;
    return SUCCESS;
}

static void require_idle(handle_t signal) {
    for (struct copy *copy = copies; copy; copy = copy->next)
        require(copy->queue != VALUE(signal), "a signal was changed during its copy");
}

int hsa_signal_destroy(handle_t signal) {
    STARTED;
    require_idle(signal);
    free(VALUE(signal));
    return SUCCESS;
}

void hsa_signal_store_screlease(handle_t signal, int64_t value) {
    LOCKED;
    require_idle(signal);
    *VALUE(signal) = value;
}

static void signal_end(const struct copy *copy) {
    int64_t *value = copy->queue;
    *value = copy->fails ? -1 : *value - 1;
}

int64_t hsa_signal_load_scacquire(handle_t signal) {
    LOCKED;
    advance(VALUE(signal), UINT64_MAX, false, signal_end);
    return *VALUE(signal);
}

/* Every other wait ends early, as any may. */
int64_t hsa_signal_wait_scacquire(handle_t signal, int condition, int64_t value, uint64_t timeout,
                                  int manner) {
    static bool ends_early;
    LOCKED;
    (void)timeout, (void)manner;
    require(condition == 2 && value == 1, "this wait would miss the end of a copy that fails");
    if (!(ends_early = !ends_early)) advance(VALUE(signal), UINT64_MAX, true, signal_end);
    return *VALUE(signal);
}

static bool is_of(const void *address, size_t len, handle_t agent) {
    struct allocation *found = allocation_at(address);
    require(found || pin_at(address, len), "the GPU cannot reach memory that is not pinned");
    return agent.handle == (found ? (uint64_t)found->device : CPU);
}

int hsa_amd_memory_async_copy(void *target, handle_t target_agent, const void *source,
                              handle_t source_agent, size_t len, uint32_t count,
                              const handle_t *dependencies, handle_t signal) {
    STARTED;
    if (!signal.handle || count || dependencies) return INVALID_ARGUMENT;
    if (!is_of(target, len, target_agent) || !is_of(source, len, source_agent)) return INVALID_AGENT;
    start_copy(target, source, len, VALUE(signal));
    return SUCCESS;
}
