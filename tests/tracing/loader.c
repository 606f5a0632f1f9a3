/* Opens each copy of the library that is named, runs a barrier in it, and closes them all. It then
 * says so, and lives until stdin ends. */
#include <dlfcn.h>
#include <stdio.h>
#include <weftlink.h>

#define CALL(library, function, ...) ((__typeof__(function) *)dlsym(library, #function))(__VA_ARGS__)

int main(int argc, char **argv) {
    void *libraries[argc];
    for (int i = 1; i < argc; i++) {
        void *library = libraries[i] = dlopen(argv[i], RTLD_NOW | RTLD_LOCAL);
        weftlink_comm *world;
        if (!library || CALL(library, weftlink_init, &world) || CALL(library, weftlink_barrier, world) ||
            CALL(library, weftlink_finish, world))
            return 1;
    }
    for (int i = 1; i < argc; i++) dlclose(libraries[i]);
    puts("closed");
    fflush(stdout);
    while (getchar() != EOF) {}
    return 0;
}
