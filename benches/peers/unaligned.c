/* Heap memory that starts in the middle of a cache line, and at another place each time. It is for
 * bench.c, with -Daligned_alloc=unaligned_allocate -Dfree=unaligned_free. */
#undef aligned_alloc
#undef free
#include <stdint.h>
#include <stdlib.h>

enum { LINE = 64 };

void *unaligned_allocate(size_t alignment, size_t bytes) {
    static size_t turn;
    char *start = aligned_alloc(alignment, bytes + alignment);
    /* An odd number of floats. */
    return start ? start + (2 * turn++ + 1) * sizeof(float) % LINE : NULL;
}

void unaligned_free(void *memory) { free((void *)((uintptr_t)memory / LINE * LINE)); }
