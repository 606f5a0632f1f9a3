/* An NVTX injection library, in the place of Nsight Systems. It writes a line for each call to the
 * file $NVTX_LOG.$WEFTLINK_RANK. */
#define NVTX_NO_IMPL
#include <inttypes.h>
#include <nvtx3/nvToolsExt.h>
#include <stdio.h>
#include <stdlib.h>

static FILE *file;
static char domain;
static nvtxRangeId_t last_range;

static void write_line(const char *call, nvtxDomainHandle_t in, nvtxRangeId_t range,
                       const nvtxEventAttributes_t *event) {
    if ((void *)in != &domain) abort();
    fprintf(file, "%s %" PRIu64, call, range);
    if (event) {
        if (event->version != NVTX_VERSION || event->size != NVTX_EVENT_ATTRIB_STRUCT_SIZE ||
            event->messageType != NVTX_MESSAGE_TYPE_ASCII || event->payloadType != NVTX_PAYLOAD_TYPE_UNSIGNED_INT64)
            abort();
        fprintf(file, " %s %" PRIu64, event->message.ascii, event->payload.ullValue);
    }
    fputc('\n', file);
}

static nvtxDomainHandle_t create(const char *name) {
    fprintf(file, "domain %s\n", name);
    return (nvtxDomainHandle_t)&domain;
}

static void mark(nvtxDomainHandle_t in, const nvtxEventAttributes_t *event) { write_line("mark", in, 0, event); }

static nvtxRangeId_t start(nvtxDomainHandle_t in, const nvtxEventAttributes_t *event) {
    write_line("start", in, ++last_range, event);
    return last_range;
}

static void end(nvtxDomainHandle_t in, nvtxRangeId_t range) { write_line("end", in, range, NULL); }

int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t get_table) {
    char path[4096];
    snprintf(path, sizeof path, "%s.%s", getenv("NVTX_LOG"), getenv("WEFTLINK_RANK"));
    const NvtxExportTableCallbacks *callbacks = get_table(NVTX_ETID_CALLBACKS);
    NvtxFunctionTable table;
    unsigned size;
    if (!(file = fopen(path, "w")) || !callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE2, &table, &size)) abort();
    *table[NVTX_CBID_CORE2_DomainCreateA] = (NvtxFunctionPointer)create;
    *table[NVTX_CBID_CORE2_DomainMarkEx] = (NvtxFunctionPointer)mark;
    *table[NVTX_CBID_CORE2_DomainRangeStartEx] = (NvtxFunctionPointer)start;
    *table[NVTX_CBID_CORE2_DomainRangeEnd] = (NvtxFunctionPointer)end;
    return 1;
}
