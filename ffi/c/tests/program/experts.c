/* Dispatch of tokens to experts. */
#include "checks.h"

void experts(void) {}
