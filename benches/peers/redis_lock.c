/* Takes and releases a lock as Redis's manual advises, and prints the time for both, in µs.
 *
 *     redis_lock PORT | redis_lock /SOCKET_FILE */
#include <hiredis/hiredis.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { BATCHES = 15, BATCH_US = 20000 };

static const char RELEASE[] =
    "if redis.call('get', KEYS[1]) == ARGV[1] then return redis.call('del', KEYS[1]) else return 0 end";

static void require(int holds, const char *what) {
    if (holds) return;
    fprintf(stderr, "redis_lock: cannot %s\n", what);
    exit(1);
}

static double now_us(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv) {
    require(argc == 2, "run without a port or a socket file");
    redisContext *redis = *argv[1] == '/' ? redisConnectUnix(argv[1]) : redisConnect("127.0.0.1", atoi(argv[1]));
    require(redis && !redis->err, "connect");
    redisReply *script = redisCommand(redis, "SCRIPT LOAD %s", RELEASE);
    require(script && script->type == REDIS_REPLY_STRING, "load the script");

    double times[BATCHES];
    for (int batch = 0, owner = 0; batch < BATCHES; batch++) {
        double start = now_us();
        int count = 0;
        for (; now_us() < start + BATCH_US; count++, owner++) {
            redisReply *taken = redisCommand(redis, "SET table/0 %d NX PX 10000", owner);
            require(taken && taken->type == REDIS_REPLY_STATUS && !strcmp(taken->str, "OK"), "lock");
            redisReply *released = redisCommand(redis, "EVALSHA %s 1 table/0 %d", script->str, owner);
            require(released && released->type == REDIS_REPLY_INTEGER && released->integer == 1, "release");
            freeReplyObject(taken);
            freeReplyObject(released);
        }
        times[batch] = (now_us() - start) / count;
    }
    qsort(times, BATCHES, sizeof *times, ascending);
    printf("%f\n", times[BATCHES / 2]);
    return 0;
}
