// Asynchronous events.
#include "objects.h"

#include <fcntl.h>
#include <poll.h>

struct queued_event {
    struct queued_event *next;
    struct async_event event;
};

void queue_event(struct context *context, uint32_t type, void *element) {
    struct queued_event **end = &context->events;
    while (*end) end = &(*end)->next;
    *end = allocate(1, sizeof **end);
    (*end)->event = (struct async_event){context, element, type, NULL};
    raise_signal(context->head.async_fd);
}

// Drops the events of one object, or all of them if it is null.
void drop_events(struct context *context, void *element) {
    for (struct queued_event **link = &context->events, *queued; (queued = *link);) {
        if (element && queued->event.element != element) {
            link = &queued->next;
            continue;
        }
        *link = queued->next;
        lower_signal(context->head.async_fd);
        free(queued);
    }
}

static unsigned *unacknowledged(const struct async_event *event) {
    switch (event->type) {
    case EVENT_JFC_ERROR:
        return &((struct jfc *)event->element)->unacknowledged_async;
    case EVENT_JFR_ERROR:
        return &((struct jfr *)event->element)->unacknowledged_async;
    case EVENT_JETTY_ERROR:
        return &((struct jetty *)event->element)->unacknowledged_async;
    default:
        return NULL;
    }
}

static bool take_event(struct context *context, struct async_event *event) {
    LOCK(&context->lock);
    struct queued_event *queued = context->events;
    if (!queued) return false;
    context->events = queued->next;
    lower_signal(context->head.async_fd);
    *event = queued->event;
    free(queued);
    if (unacknowledged(event)) ++*unacknowledged(event);
    return true;
}

int urma_get_async_event(struct context *context, struct async_event *event) {
    if (!context || !event) return EINVAL;
    CHECK(context, CONTEXT);
    int fd = context->head.async_fd;
    while (!take_event(context, event)) {
        if (context->head.device->bonding || fcntl(fd, F_GETFL) & O_NONBLOCK) return errno = EAGAIN, FAIL;
        if (poll(&(struct pollfd){fd, POLLIN, 0}, 1, -1) < 0) return FAIL;
    }
    // The real library takes a reset's event from the kernel, and then calls it a failure.
    return event->type == EVENT_RESET ? FAIL : 0;
}

void urma_ack_async_event(struct async_event *event) {
    if (!event || !event->context) return;
    CHECK(event->context, CONTEXT);
    LOCK(&event->context->lock);
    unsigned *count = unacknowledged(event);
    if (count && !(*count)--) broken("an event was acknowledged twice");
}
