/* Resharding. */
#include "checks.h"

void resharding(void) {}
