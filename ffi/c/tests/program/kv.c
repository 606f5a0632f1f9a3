/* Transfers of KV-cache pages. */
#include "checks.h"

void kv_cache(void) {}
