/* The worst allocator that a program could have: every call discards a page, which umlx5 must tell
 * the card. So a call from under the card's lock waits for ever. */
#include <stddef.h>
#include <sys/mman.h>

void *__libc_malloc(size_t size);
void *__libc_calloc(size_t count, size_t size);
void *__libc_realloc(void *block, size_t size);
void __libc_free(void *block);

static void discard(void)
{
    static _Alignas(4096) char page[4096];
    madvise(page, sizeof page, MADV_DONTNEED);
}

void *malloc(size_t size)
{
    return discard(), __libc_malloc(size);
}

void *calloc(size_t count, size_t size)
{
    return discard(), __libc_calloc(count, size);
}

void *realloc(void *block, size_t size)
{
    return discard(), __libc_realloc(block, size);
}

void free(void *block)
{
    discard(), __libc_free(block);
}
