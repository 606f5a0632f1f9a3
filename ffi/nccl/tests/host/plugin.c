/* Loads the plugin, and hides the differences between its versions. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "host.h"

int version;
const net_v6 *net;
static void *library;
static char file[256];

#define AS(number) ((const net_v##number *)net)

void load_plugin(void) {
    const char *name = getenv("NCCL_NET_PLUGIN");
    CHECK(name);
    snprintf(file, sizeof file, "libnccl-net-%s.so", name);
    library = dlopen(file, RTLD_NOW | RTLD_LOCAL);
    if (!library) fail(__FILE__, __LINE__, dlerror());
    char symbol[32];
    snprintf(symbol, sizeof symbol, "ncclNetPlugin_v%d", version);
    CHECK(net = dlsym(library, symbol));
    CHECK(!strcasecmp(net->name, name));
}

void unload_plugin(void) {
    CHECK(!dlclose(library));
    CHECK(library = dlopen(file, RTLD_NOW | RTLD_NOLOAD));
    CHECK(!dlclose(library));
}

result net_init(void **out, int traffic_class) {
    comm_config config = {traffic_class};
    if (version >= 11) return AS(11)->init(out, 77, &config, log_line, NULL);
    *out = NULL;
    return version == 10 ? AS(10)->init(log_line, NULL) : net->init(log_line);
}

result net_finalize(void *it) { return version >= 11 ? AS(11)->finalize(it) : SUCCESS; }

result net_set_attributes(void *it) {
    int32_t unknown[11];
    memset(unknown, 0xff, sizeof unknown);
    return version >= 11 ? AS(11)->setNetAttr(it, unknown) : SUCCESS;
}

#define TAKE(field) out->field = it->field
#define TAKE_V6 TAKE(name), TAKE(pciPath), TAKE(guid), TAKE(ptrSupport), TAKE(speed), TAKE(port), TAKE(latency), \
                TAKE(maxComms), TAKE(maxRecvs)
#define TAKE_V7 TAKE_V6, TAKE(netDeviceType), TAKE(netDeviceVersion)
#define TAKE_V8 TAKE_V7, TAKE(regIsGlobal)
#define TAKE_V9 TAKE_V8, TAKE(forceFlush), TAKE(maxP2pBytes), TAKE(maxCollBytes), \
                memcpy(&out->vProps, &it->vProps, sizeof it->vProps)
#define TAKE_V10 TAKE_V9
#define TAKE_V11 TAKE_V9, TAKE(maxMultiRequestSize)
#define TAKE_V12 TAKE_V11, TAKE(railId), TAKE(planeId)
#define GET(number)                                                                         \
    case number: {                                                                          \
        properties_v##number it[2];                                                         \
        memset(it, filling, sizeof it);                                                     \
        result code = AS(number)->getProperties(which, out ? it : NULL);                    \
        for (size_t i = 0; i < sizeof *it; i++) CHECK(((unsigned char *)&it[1])[i] == filling); \
        if (code == SUCCESS) memset(out, 0, sizeof *out), TAKE_V##number;                   \
        return code;                                                                        \
    }

result net_properties(int which, properties_v12 *out, int filling) {
    switch (version) { GET(6) GET(7) GET(8) GET(9) GET(10) GET(11) GET(12) }
    abort();
}

result net_fuse(int *made, int count, const int *members) {
    members_v12 newest = {count, {0}};
    for (int i = 0; i < count && i < 8; i++) newest.devs[i] = members[i];
    members_v9 earlier;
    memcpy(&earlier, &newest, sizeof earlier);
    return version == 12 ? AS(12)->makeVDevice(made, &newest) : AS(9)->makeVDevice(made, &earlier);
}

result net_listen(void *in, int on, void *handle, void **comm) {
    return version >= 11 ? AS(11)->listen(in, on, handle, comm) : net->listen(on, handle, comm);
}

result net_connect(void *in, int on, void *handle, void **comm) {
    comm_config config = {-1};
    void *offload = NULL;
    result code = version >= 11   ? AS(11)->connect(in, on, handle, comm, &offload)
                  : version == 10 ? AS(10)->connect(on, &config, handle, comm, &offload)
                  : version >= 7  ? AS(7)->connect(on, handle, comm, NULL)
                                  : net->connect(on, handle, comm);
    CHECK(!offload);
    return code;
}

result net_accept(void *listener, void **comm) {
    void *offload = NULL;
    result code = version >= 7 ? AS(7)->accept(listener, comm, rank ? &offload : NULL) : net->accept(listener, comm);
    CHECK(!offload);
    return code;
}

result net_register(void *comm, void *data, size_t bytes, int type, void **memory) {
    return version >= 8 ? AS(8)->regMr(comm, data, bytes, type, memory)
                        : net->regMr(comm, data, (int)bytes, type, memory);
}

result net_isend(void *comm, void *data, size_t bytes, int tag, void *memory, void **request) {
    return version >= 10  ? AS(10)->isend(comm, data, bytes, tag, memory, NULL, request)
           : version == 9 ? AS(9)->isend(comm, data, bytes, tag, memory, request)
                          : net->isend(comm, data, (int)bytes, tag, memory, request);
}

result net_irecv(void *comm, int n, void **data, size_t *bytes, int *tags, void **memories, void **request) {
    if (version >= 10) return AS(10)->irecv(comm, n, data, bytes, tags, memories, NULL, request);
    if (version == 9) return AS(9)->irecv(comm, n, data, bytes, tags, memories, request);
    int narrow[MAX_GROUP];
    for (int i = 0; bytes && i < n && i < MAX_GROUP; i++) narrow[i] = (int)bytes[i];
    return net->irecv(comm, n, data, bytes ? narrow : NULL, tags, memories, request);
}
