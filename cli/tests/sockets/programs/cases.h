/* A case is two functions, which run in two processes on the ends of a warm connection. */
#include "common.h"

typedef void role(struct end *);

struct test_case {
    const char *name;
    role *first, *second;
};

extern const struct test_case escapes[], waits[], faults[];
extern int listener;
extern pid_t second_process;

/* Waits until the other process has come to its own call of this. */
void meet(void);
/* The rest of a conversation with `talk`, for another program to go on with. */
void go_on(struct end *end);
void talk(struct end *end);
/* Checks that more bytes go by the fast path, or none do. The other end calls `echo`. */
void check_path(struct end *end, bool is_fast);
void echo(struct end *end);
/* A system call that no library sees. */
long raw_call(long number, long a, long b, long c);
