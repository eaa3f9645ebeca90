/* Short forms of what only mlx5 has: dynamically connected transport and signature keys. */
#pragma once

#include "loopback.h"

#define DC_KEY 0x0123456789abcdef

/* Either is ready. A target has a shared receive queue of its own unless it is given one. */
#define new_initiator(...) create_initiator(OPTIONS(.type = IBV_QPT_DRIVER, __VA_ARGS__))
#define new_target(...) create_target(OPTIONS(.type = IBV_QPT_DRIVER, __VA_ARGS__))

struct endpoint *create_initiator(struct options options);
struct endpoint *create_target(struct options options);
struct destination way_to(struct address target);
/* The parent gets an initiator whose requests go to the child's target. */
struct endpoint *connect_dynamically(struct options options);

/* A reliable connected endpoint, in the reset state, that can configure keys. */
#define key_endpoint(flags, ...) create_key_endpoint(flags, OPTIONS(__VA_ARGS__))

struct endpoint *create_key_endpoint(uint32_t create_flags, struct options options);
struct mlx5dv_qp_ex *dv_of(struct endpoint *e);
struct mlx5dv_mkey *new_key(struct ibv_pd *pd, unsigned pieces, bool signs);
/* Loads `key` with every right, and with `signatures` unless that is null. */
void configure_key(struct endpoint *e, struct mlx5dv_mkey *key, const struct ibv_sge *pieces,
                   unsigned count, const struct mlx5dv_sig_block_attr *signatures);

#define T10_DIF(size, ...)                                                                         \
    (&(struct mlx5dv_sig_block_domain){MLX5DV_SIG_TYPE_T10DIF,                                     \
        .sig.dif = &(struct mlx5dv_sig_t10dif){.bg_type = __VA_ARGS__}, .block_size = MLX5DV_BLOCK_SIZE_##size})
#define CRC(size, kind, seed)                                                                      \
    (&(struct mlx5dv_sig_block_domain){MLX5DV_SIG_TYPE_CRC,                                        \
        .sig.crc = &(struct mlx5dv_sig_crc){MLX5DV_SIG_CRC_TYPE_##kind, seed},                     \
        .block_size = MLX5DV_BLOCK_SIZE_##size})
#define SIGNATURES(...) (&(struct mlx5dv_sig_block_attr){.check_mask = 0xff, __VA_ARGS__})
