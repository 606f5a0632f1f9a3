/* The shortest job: start, meet, and finish. Link it with an adapter (adapter.h).
 * Prints the most KiB that any rank has resident once it has talked to the others. */
#include <stdio.h>

#include "adapter.h"

static double resident_kibibytes(void) {
    char line[256];
    double kibibytes = -1;
    FILE *status = fopen("/proc/self/status", "r");
    while (status && fgets(line, sizeof line, status)) sscanf(line, "VmRSS: %lf", &kibibytes);
    if (status) fclose(status);
    return kibibytes;
}

int main(void) {
    int rank, ranks;
    lib_start(&rank, &ranks);
    lib_barrier();
    double most = lib_max(resident_kibibytes());
    if (rank == 0) printf("%.0f\n", most);
    lib_finish();
    return most < 0;
}
