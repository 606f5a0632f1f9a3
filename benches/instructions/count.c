/* Counts the instructions of small messages under `callgrind --collect-atstart=no`, on two ranks:
 *
 *     count blocking|stream|broadcast FIFO
 *
 * Rank 0 sends a burst, and tells rank 1 through the FIFO. So no count includes any waiting. */
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <valgrind/callgrind.h>

/* Included whole, for its communicator. */
#include "../peers/adapter_weftlink.c"

enum { WARM_UP = 10, ROUNDS = 200, BURST = 50 };

int main(int argc, char **argv) {
    int rank, ranks;
    if (argc != 3) return 2;
    lib_start(&rank, &ranks);
    int is_stream = !strcmp(argv[1], "stream"), is_broadcast = !strcmp(argv[1], "broadcast");
    int fifo = open(argv[2], O_RDWR);
    uint64_t words[BURST], signal = 0;
    for (uint64_t round = 0; round < WARM_UP + ROUNDS; round++) {
        for (int i = 0; i < BURST; i++) words[i] = rank == 0 ? round + i : ~0ull;
        /* Rank 1 is in no call while the burst arrives, or it would take it in there. */
        if (rank == 1) lib_send(&signal, 0, 0);
        if (rank == 0) lib_recv(&signal, 0, 1);
        if (rank == 1 && read(fifo, &signal, 1) != 1) abort();

        if (round >= WARM_UP) CALLGRIND_TOGGLE_COLLECT;
        if (is_stream && rank == 0) lib_send_window(words, 8, BURST, 1);
        if (is_stream && rank == 1) lib_recv_window(words, 8, BURST, 0);
        for (int i = 0; i < BURST && !is_stream; i++) {
            if (is_broadcast) check(weftlink_broadcast(world, &words[i], 8, 0));
            else if (rank == 0) lib_send(&words[i], 8, 1);
            else lib_recv(&words[i], 8, 0);
        }
        if (round >= WARM_UP) CALLGRIND_TOGGLE_COLLECT;

        if (rank == 0 && write(fifo, &signal, 1) != 1) abort();
        for (int i = 0; i < BURST; i++)
            if (words[i] != round + i) abort();
    }
    lib_finish();
    return 0;
}
