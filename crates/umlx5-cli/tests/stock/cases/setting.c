/* A setting that did not take hold would let its tests pass for the wrong reason. */
#include "harness.h"

#include <sys/uio.h>
#include <unistd.h>

SOLO_CASE(process_vm_is_denied)
{
    char byte = 0;
    struct iovec piece = {&byte, 1};
    CHECK(process_vm_writev(getpid(), &piece, 1, &piece, 1, 0) == -1 && errno == EPERM);
    CHECK(process_vm_readv(getpid(), &piece, 1, &piece, 1, 0) == -1 && errno == EPERM);
}
