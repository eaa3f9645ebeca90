/* For cases about keys, which one process can try on itself. */
#pragma once

#include "verbs.h"

#include <infiniband/mlx5dv.h>

/* Opens mlx5_0 with DEVX, as `mlx5dv_create_mkey` needs, and allocates a domain on it. */
struct ibv_pd *open_devx_domain(void);

/* Has a new pair of queue pairs in `pd` write 8 bytes to `address` under `rkey`. */
enum ibv_wc_status write_word(struct ibv_pd *pd, uint32_t rkey, const void *address, uint64_t word);

/* The write lands at the same address in this process, or is refused. */
#define CHECK_REACHES(pd, rkey, address) check_reaches(HERE, pd, rkey, address)
#define CHECK_SHUT(pd, rkey, address)                                                              \
    CHECK_EQ(write_word(pd, rkey, address, 1), IBV_WC_REM_ACCESS_ERR)

void check_reaches(const char *where, struct ibv_pd *pd, uint32_t rkey, void *address);
