#ifndef CHECKS_H
#define CHECKS_H

#include <stdlib.h>
#include <string.h>
#include <weftlink.h>

enum { MAX_RANKS = 8, LONG_MESSAGE = 3000001 };

extern weftlink_comm *comm;
extern int rank, ranks, next, previous;

void check(int holds, const char *what, const char *file, int line);

#define CHECK(condition) check(condition, #condition, __FILE__, __LINE__)
#define OK(call) CHECK((call) == WEFTLINK_OK)
#define FAILS(call, code, text) CHECK((call) == (code) && strstr(weftlink_last_error(), text))
#define BAD(call, text) FAILS(call, WEFTLINK_ERROR_ARGUMENT, text)

void messages(void), probes(void), counters(void), threads(void), bad_arguments(void), embedding(void);
void collectives(void), rooted(void), operations(void), varying(void), in_flight(void), communicators(void);
void faults(void), windows(void), host_memory(void), device_memory(weftlink_vendor vendor);
void resharding(void), experts(void), kv_cache(void), remote_calls(void), locks(void);

#endif
