// Faults that a test asks for. README.md gives their grammar.
#include "objects.h"

#include <fcntl.h>
#include <strings.h>

enum action {
    GO_DOWN,
    COME_UP,
    FATAL,
    REPLUG,
    RESET,
    JETTY_FAILS,
    JFC_FAILS,
    JFR_FAILS,
    EID_CHANGES,
    UNREGISTER_FAILS,
    BAD_STATUS,
    ACTIONS
};

static const char *const action_names[ACTIONS] = {
    "port-down", "port-up",   "fatal",      "replug",           "reset", "jetty-error",
    "jfc-error", "jfr-error", "eid-change", "unregister-error", "error",
};

enum { LOOK_EVERY_MS = 5 };

struct fault {
    struct fault *next;
    enum action action;
    struct device *device;
    uint32_t status;
    uint64_t at_request, at_time, milliseconds;
};

static struct fault *faults;
static pthread_mutex_t faults_lock = PTHREAD_MUTEX_INITIALIZER; // Taken last.
static _Atomic unsigned counted_faults;
static char *control_path;
static off_t control_offset;

static void add(struct fault fault) {
    LOCK(&faults_lock);
    struct fault **end = &faults;
    while (*end) end = &(*end)->next;
    *end = allocate(1, sizeof fault);
    **end = fault;
    if (fault.at_request) counted_faults++;
}

static uint64_t number(const char *word, const char *after) {
    char *end = NULL;
    uint64_t value = word ? strtoull(word, &end, 10) : 0;
    if (!word || end == word || *end) fail("in a fault, a number must follow \"%s\"", after);
    return value;
}

static void parse_one(char *text) {
    const char *gaps = " \t\r=";
    char *word = strtok_r(text, gaps, &text);
    if (!word) return;
    struct fault fault = {0};
    while (fault.action < ACTIONS && strcasecmp(word, action_names[fault.action])) fault.action++;
    if (fault.action == ACTIONS) fail("there is no fault called \"%s\"", word);
    if (fault.action == BAD_STATUS) fault.status = (uint32_t)number(strtok_r(text, gaps, &text), word);
    const char *name = strtok_r(text, gaps, &text);
    for (unsigned i = 0; name && i < device_count; i++)
        if (!strcmp(name, devices[i].head.name)) fault.device = &devices[i];
    if (!fault.device) fail("the name of a device must follow the fault \"%s\"", word);
    while ((word = strtok_r(text, gaps, &text))) {
        uint64_t value = number(strtok_r(text, gaps, &text), word);
        if (!strcasecmp(word, "after"))
            fault.at_request = fault.device->requests + value + 1;
        else if (!strcasecmp(word, "for") && fault.action == GO_DOWN)
            fault.milliseconds = value;
        else if (strcasecmp(word, "rank"))
            fail("a fault takes \"after\", \"rank\" and, for port-down, \"for\", but not \"%s\"", word);
        else if (value != number_setting("WEFTLINK_RANK", UINT64_MAX))
            return;
    }
    add(fault);
}

static void parse(const char *text) {
    char *copy = strdup(text), *rest = copy;
    for (char *one; (one = strtok_r(rest, ",;\n", &rest));) parse_one(one);
    free(copy);
}

void faults_start(void) {
    const char *text = getenv("URMA_STAND_IN_FAULTS"), *path = getenv("URMA_STAND_IN_CONTROL");
    if (text) parse(text);
    if (path && *path) control_path = strdup(path);
}

static void read_control_file(void) {
    int fd = control_path ? open(control_path, O_RDONLY | O_CLOEXEC) : -1;
    if (fd < 0) return;
    char text[4096];
    LOCK(&contexts_lock);
    ssize_t length = pread(fd, text, sizeof text, control_offset);
    close(fd);
    char *line_end = length > 0 ? memrchr(text, '\n', (size_t)length) : NULL;
    if (!line_end) return;
    *line_end = 0;
    control_offset += line_end + 1 - text;
    parse(text);
}

static void strike(struct context *context, enum action action) {
    static const uint32_t device_events[ACTIONS] = {
        [GO_DOWN] = EVENT_PORT_DOWN,   [COME_UP] = EVENT_PORT_ACTIVE, [FATAL] = EVENT_DEVICE_FATAL,
        [REPLUG] = EVENT_DEVICE_FATAL, [RESET] = EVENT_RESET,         [EID_CHANGES] = EVENT_EID_CHANGE,
    };
    LOCK(&context->lock);
    uintptr_t index = action == EID_CHANGES ? context->head.eid_index : 0;
    if (device_events[action]) queue_event(context, device_events[action], (void *)index);
    for (struct jetty *jetty = context->jetties; jetty; jetty = jetty->next) {
        if (action == JETTY_FAILS) queue_event(context, EVENT_JETTY_ERROR, jetty);
        if (action == JETTY_FAILS || action == FATAL || action == REPLUG || action == RESET)
            jetty_stop(jetty, JETTY_ERROR);
    }
    for (struct jfc *jfc = context->jfcs; jfc && action == JFC_FAILS; jfc = jfc->next) {
        jfc->failed = true;
        queue_event(context, EVENT_JFC_ERROR, jfc);
    }
    for (struct jfr *jfr = context->jfrs; jfr && action == JFR_FAILS; jfr = jfr->next) {
        jfr->inbox->serial = SERIAL_OUT_OF_SERVICE;
        queue_event(context, EVENT_JFR_ERROR, jfr);
    }
}

// The part that requests notice. It needs no lock, so it can happen at an exact count.
static void change_device(const struct fault *fault) {
    struct device *device = fault->device;
    if (fault->action == BAD_STATUS) device->next_status = fault->status;
    if (fault->action == UNREGISTER_FAILS) device->refuses_to_unregister = true;
    bool dies = fault->action == FATAL || fault->action == REPLUG;
    if (dies) device->dead = true;
    if (dies || fault->action == GO_DOWN || fault->action == COME_UP)
        own_card->port_down[device->index] = fault->action != COME_UP || device->dead;
    if (fault->action == REPLUG) device->replugged = true;
}

void faults_count(struct device *device) {
    uint64_t count = ++device->requests;
    if (!counted_faults) return;
    LOCK(&faults_lock);
    for (struct fault *fault = faults; fault; fault = fault->next) {
        if (fault->device != device || !fault->at_request || fault->at_request > count) continue;
        fault->at_request = 0;
        counted_faults--;
        change_device(fault);
        fault->status = CR_SUCCESS;
        card_ring(own_card);
    }
}

static struct fault *take_due(bool *timer_runs) {
    LOCK(&faults_lock);
    for (struct fault *fault = faults; fault; fault = fault->next) {
        *timer_runs |= fault->at_time != 0;
        if (fault->at_request || fault->at_time > microseconds()) continue;
        UNLINK(&faults, fault);
        return fault;
    }
    return NULL;
}

int faults_apply(void) {
    static _Atomic uint64_t next_read;
    if (control_path && microseconds() >= next_read) {
        next_read = microseconds() + LOOK_EVERY_MS * 1000;
        read_control_file();
    }
    bool timer_runs = false;
    LOCK(&contexts_lock);
    for (struct fault *fault; (fault = take_due(&timer_runs)); free(fault)) {
        if (fault->action != BAD_STATUS || fault->status != CR_SUCCESS) change_device(fault);
        for (struct context *context = contexts; context; context = context->next)
            if (context->head.device == fault->device) strike(context, fault->action);
        if (fault->milliseconds)
            add((struct fault){
                .action = COME_UP, .device = fault->device, .at_time = microseconds() + fault->milliseconds * 1000});
    }
    return control_path || timer_runs ? LOOK_EVERY_MS : -1;
}

void weftlink_stand_in_inject(const char *text) {
    if (!own_card) fail("a fault was injected before any device was opened");
    parse(text);
    faults_apply();
    card_ring(own_card);
}
