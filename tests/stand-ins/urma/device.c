// Starting the library; devices, their limits, and contexts.
#include "objects.h"

#include <dlfcn.h>

struct device devices[MAX_DEVICES];
unsigned device_count;
struct context *contexts;
pthread_mutex_t contexts_lock = PTHREAD_MUTEX_INITIALIZER;
bool inherited;

static bool initialised, no_permission;
static uint32_t queue_depth;

uint32_t max_queue_depth(void) { return queue_depth; }

uint32_t max_jfc_depth(void) { return 16 * queue_depth; }

int batch_limit(const struct context *context, int capacity) {
    int bonded = RELEASE < RELEASE_00cc16f1 ? 16 : 32;
    return context->head.device->bonding && capacity > bonded ? bonded : capacity;
}

// Priority 0 suits nothing, so that a caller who never chose one is found out.
static uint32_t tps_of_priority(unsigned priority) { return priority < 4 ? 0 : 1u << (priority < 8 ? TP_CTP : TP_RTP); }

bool priority_suits(unsigned priority, unsigned tp_type) {
    return RELEASE < RELEASE_b081 || tps_of_priority(priority) & 1u << tp_type;
}

struct object_id id_in(struct context *context, uint32_t id) {
    return (struct object_id){card_eid(context->head.device->index), 0, id};
}

static void add_devices(const char *list) {
    char *names = strdup(list), *rest = names;
    for (char *name; (name = strtok_r(rest, ", ", &rest));) {
        if (device_count == MAX_DEVICES) fail("URMA_STAND_IN_DEVICES names more than %d devices", MAX_DEVICES);
        struct device *device = &devices[device_count];
        device->index = device_count++;
        device->bonding = !strncmp(name, "bonding", strlen("bonding"));
        snprintf(device->head.name, sizeof device->head.name, "%s", name);
        // A caller may open the device's file to learn why it was refused. Even root cannot write the first.
        strcpy(device->head.path, no_permission ? "/proc/sys/kernel/ostype" : "/dev/null");
    }
    free(names);
}

static void after_fork(void) {
    inherited |= contexts != NULL;
    contexts_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    card_forget_all();
}

static void power_on(void) {
    if (inherited) broken("the process forked with live resources");
    LOCK(&contexts_lock);
    if (own_card) return;
    card_create();
    worker_start();
}

int urma_init(void *attributes) {
    (void)attributes;
    if (RELEASE == RELEASE_lts_24_12) broken("24.12 LTS gives the access bits other meanings, and must be refused");
    LOCK(&contexts_lock);
    if (initialised) return EEXIST;
    const char *host = getenv("URMA_STAND_IN_HOST"), *names = getenv("URMA_STAND_IN_DEVICES");
    if (!host) host = "";
    if (!strcmp(host, "no-provider")) return FAIL;
    no_permission = !strcmp(host, "no-permission");
    bool no_device = !strcmp(host, "no-device");
    if (*host && !no_permission && !no_device)
        fail("URMA_STAND_IN_HOST must be no-provider, no-device or no-permission, not \"%s\"", host);
    uint64_t depth = number_setting("URMA_STAND_IN_DEPTH", MAX_JFR_DEPTH);
    if (!depth || depth > MAX_JFR_DEPTH) fail("URMA_STAND_IN_DEPTH must be from 1 to %d", MAX_JFR_DEPTH);
    queue_depth = (uint32_t)depth;
    if (!no_device) add_devices(names && *names ? names : "udma0");
    faults_start();
    pthread_atfork(NULL, NULL, after_fork);
    // The worker's code must outlive any dlclose.
    Dl_info self;
    if (dladdr(&initialised, &self)) dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD | RTLD_NODELETE);
    initialised = true;
    return 0;
}

int urma_uninit(void) { broken("urma_uninit unloads the providers under every other user in the process"); }

// Looking for devices frees those that have gone, whatever still points to them.
static void rescan(void) {
    LOCK(&contexts_lock);
    for (struct context *context = contexts; context; context = context->next)
        if (context->head.device->replugged) broken("listing devices freed one that has gone, under an open context");
    for (struct device *device = devices; device < devices + device_count; device++)
        if (device->replugged) device->replugged = device->dead = own_card->port_down[device->index] = false;
}

struct device **urma_get_device_list(int *count) {
    if (!count) return refuse(EINVAL);
    if (!initialised) broken("urma_get_device_list before urma_init");
    rescan();
    *count = (int)device_count;
    if (!device_count) return refuse(ENODEV);
    struct device **list = allocate(device_count, sizeof *list);
    for (unsigned i = 0; i < device_count; i++) list[i] = &devices[i];
    return list;
}

void urma_free_device_list(struct device **list) { free(list); }

struct device *urma_get_device_by_name(const char *name) {
    if (!name) return refuse(EINVAL);
    rescan();
    for (unsigned i = 0; i < device_count; i++)
        if (!strcmp(devices[i].head.name, name)) return &devices[i];
    return refuse(ENODEV);
}

// A device's EIDs need not start at index 0.
static uint32_t eid_index(const struct device *device) { return device->bonding ? 0 : 1; }

struct eid_info *urma_get_eid_list(struct device *device, uint32_t *count) {
    if (!device || !count) return refuse(EINVAL);
    power_on();
    struct eid_info *list = allocate(1, sizeof *list);
    *list = (struct eid_info){card_eid(device->index), eid_index(device)};
    *count = 1;
    return list;
}

void urma_free_eid_list(struct eid_info *list) { free(list); }

int urma_query_device(struct device *device, struct device_attr *attributes) {
    if (!device || !attributes) return errno = EINVAL;
    if (no_permission && RELEASE >= RELEASE_b081) return errno = EACCES, FAIL;
    power_on();
    enum { CAS = 1, FADD = 4, BOTH_TPS = 1 << TP_RTP | 1 << TP_CTP, FEATURE_SUSPEND = 1 << 12, FEATURE_CTP = 1 << 18 };
    enum { MTU_4096 = 5, SPEED_400G = 12 };
    memset(attributes, 0, sizeof *attributes);
    attributes->guid[15] = (uint8_t)(1 + device->index);
    attributes->cap = (struct device_cap){
        .feature = FEATURE_SUSPEND | (RELEASE >= RELEASE_b081 ? FEATURE_CTP : 0),
        .max_jfc = MAX_JETTIES,
        .max_jfs = MAX_JETTIES - 1,
        .max_jfr = MAX_JFRS - 1,
        .max_jetty = MAX_JETTIES - 1,
        .max_jfc_depth = max_jfc_depth(),
        .max_jfs_depth = queue_depth,
        .max_jfr_depth = queue_depth,
        .max_inline = MAX_INLINE,
        .max_jfs_sge = MAX_SEND_SGE,
        .max_jfs_rsge = 1,
        .max_jfr_sge = MAX_JFR_SGE,
        .max_msg_size = MAX_SEND,
        .max_read_size = MAX_TRANSFER,
        .max_write_size = MAX_TRANSFER,
        .max_cas_size = 8,
        .max_fadd_size = 8,
        .atomics = CAS | FADD,
        .modes = MODE_RM | MODE_RC,
        .ceq_count = 1,
        .max_eids = 2,
        .page_sizes = PAGE,
        .rm_orders = 1 << (ORDER_INITIATOR - 1),
        .rc_orders = 1 << (ORDER_TARGET - 1) | 1 << (ORDER_LOWER_LAYER - 1),
        .rm_tps = BOTH_TPS,
        .rc_tps = BOTH_TPS,
    };
#if RELEASE >= RELEASE_b081
    for (unsigned priority = 0; priority < 16; priority++) {
        attributes->cap.priorities[priority].service_level = priority;
        attributes->cap.priorities[priority].tps = tps_of_priority(priority);
    }
#endif
    uint32_t state = own_card->port_down[device->index] ? PORT_DOWN : PORT_ACTIVE;
    attributes->port_count = 1;
    attributes->ports[0] = (struct port_attr){MTU_4096, state, 4, SPEED_400G, MTU_4096};
    return 0;
}

struct context *urma_create_context(struct device *device, uint32_t index) {
    if (!device) return refuse(EINVAL);
    if (index != eid_index(device) || no_permission || device->dead) return refuse(EIO);
    power_on();
    int async_fd = new_signal_fd();
    if (async_fd < 0) return NULL;
    struct context *context = allocate(1, sizeof *context);
    context->head = (struct context_head){
        .device = device, .device_fd = -1, .async_fd = async_fd, .eid = card_eid(device->index), .eid_index = index};
    context->kind = CONTEXT;
    context->random = number_setting("URMA_STAND_IN_SEED", 1);
    pthread_mutex_init(&context->lock, NULL);
    LOCK(&contexts_lock);
    context->next = contexts;
    return contexts = context;
}

int urma_delete_context(struct context *context) {
    if (!context) return EINVAL;
    CHECK(context, CONTEXT);
    // The real one says EAGAIN, which a destructor would not notice.
    if (context->children) broken("a context was deleted before %u of its objects", context->children);
    LOCK(&contexts_lock);
    UNLINK(&contexts, context);
    drop_events(context, NULL);
    close(context->head.async_fd);
    DISCARD(context);
    return 0;
}

// Only the choice of a bonding mode and level is modelled. It makes no difference here.
int urma_user_ctl(struct context *context, struct control *in, struct control *out) {
    enum { SET_BONDING_MODE = 7, STANDALONE = 0, MODES = 3, LEVELS = 2 };
    if (!context || !in || !out) return EINVAL;
    CHECK(context, CONTEXT);
    if (in->opcode != SET_BONDING_MODE) fail("user control %u is not modelled", in->opcode);
    if (RELEASE < RELEASE_b081 || !context->head.device->bonding)
        broken("user control %u means something else to this provider", in->opcode);
    const uint32_t *mode_and_level = (void *)in->address;
    // The library turns each of the provider's refusals into the same status.
    if (!mode_and_level || in->length != 8 || mode_and_level[0] >= MODES || mode_and_level[1] >= LEVELS ||
        context->children)
        return FAIL;
    if (mode_and_level[0] != STANDALONE) fail("bonding modes with several paths are not modelled");
    return 0;
}
