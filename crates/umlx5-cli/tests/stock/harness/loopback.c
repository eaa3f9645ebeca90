/* Trying a key within one process. */
#include "loopback.h"

struct ibv_pd *open_devx_domain(void)
{
    struct mlx5dv_context_attr attr = {.flags = MLX5DV_CONTEXT_FLAGS_DEVX};
    struct ibv_context *context = mlx5dv_open_device(default_pd->context->device, &attr);
    CHECK(context);
    struct ibv_pd *pd = ibv_alloc_pd(context);
    CHECK(pd);
    return pd;
}

enum ibv_wc_status write_word(struct ibv_pd *pd, uint32_t rkey, const void *address, uint64_t word)
{
    struct endpoint *from = new_endpoint(.pd = pd, .max_inline = 8), *to = new_endpoint(.pd = pd);
    connect_locally(from, to);
    post(from, WRITE, .local = {(uintptr_t)&word, sizeof word, 0},
         .remote = {(uintptr_t)address, 0, rkey}, .flags = IBV_SEND_INLINE);
    enum ibv_wc_status status = next_completion(from).status;
    free_endpoint(from);
    free_endpoint(to);
    return status;
}

void check_reaches(const char *where, struct ibv_pd *pd, uint32_t rkey, void *address)
{
    static _Thread_local uint64_t word;
    word += 0x0123456789abcdef;
    check_eq(where, "the write's status", write_word(pd, rkey, address, word), IBV_WC_SUCCESS);
    check_same(where, address, (uint8_t *)&word, sizeof word);
}
