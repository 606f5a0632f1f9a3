/* What the test programs share. They run on the kernel's TCP too, which keeps their checks honest. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/select.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define CHECK(condition)                                                                          \
    do {                                                                                          \
        if (!(condition)) {                                                                       \
            fprintf(stderr, "%s:%d: not %s (errno: %m)\n", __FILE__, __LINE__, #condition);       \
            _exit(1);                                                                             \
        }                                                                                         \
    } while (0)
#define FAILS(call, error) CHECK((call) == -1 && errno == (error))
/* Bounded only so that a broken test ends. */
#define EVENTUALLY(condition)                                                                     \
    for (double until = seconds() + PATIENCE; !(condition); usleep(100)) CHECK(seconds() < until)
#define COUNT(array) (sizeof(array) / sizeof *(array))

enum { PATIENCE = 60, KIB = 1 << 10, MIB = 1 << 20 };

/* One end of a connection, and how far it has come in each direction. */
struct end {
    int fd;
    uint64_t sent, received;
};

struct fast_bytes {
    uint64_t sent, received;
};

double seconds(void);
/* Whether the connections of this run must reach the fast path. */
bool expects_fast_path(void);
struct fast_bytes fast_bytes(int fd);

/* Each byte of a stream follows from its offset, so any loss or reordering shows. */
void fill(uint8_t *bytes, size_t len, uint64_t offset);
bool matches(const uint8_t *bytes, size_t len, uint64_t offset);
void put(struct end *end, size_t len);
void get(struct end *end, size_t len);
void get_end_of_file(struct end *end);

int listen_anywhere(void);
int dial(int listener);
int answer(int listener);
void no_delay(int fd);
/* Both ends call it, and only one leads. It returns once both directions have switched. */
void warm_up(struct end *end, bool leads);

/* The child dies with its parent. */
pid_t fork_child(void);
void join(pid_t child);
