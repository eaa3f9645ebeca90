/* Streams of writes from a key of the parent's into one of the child's: indirect, or with signatures. */
#include "offloads.h"
#include "probe.h"

enum { PIECES = 16, WINDOW = 8 };

/* Where `wire` is set, the sender adds a field to each block, and the receiver checks and strips it. */
static void stream(unsigned pieces, const struct mlx5dv_sig_block_domain *wire, size_t block, size_t field)
{
    size_t length = wanted_length(), on_wire = length + length / block * field;
    default_pd = open_devx_domain();
    struct endpoint *e = connect_to_peer(key_endpoint(0));
    struct region region = region_over(default_pd, small_pages(length), length, FULL_ACCESS);
    if (parent)
        fill(region.bytes, length, 1);
    /* Backwards, so that no two pieces make one. */
    struct ibv_sge list[PIECES];
    for (size_t i = 0; i < pieces; i++)
        list[i] = local(&region, length - (i + 1) * (length / pieces), length / pieces);
    struct mlx5dv_mkey *key = new_key(default_pd, pieces, wire);
    configure_key(e, key, list, pieces, wire ? SIGNATURES(.wire = wire) : NULL);
    struct ibv_sge mine = {0, on_wire, key->lkey}, theirs = mine;
    swap(&theirs);

    size_t messages = (2048 * MIB) / length;
    double start = now();
    for (size_t posted = 0, done = 0; parent && done < messages; done++) {
        for (; posted < messages && posted - done < WINDOW; posted++)
            post(e, WRITE, .local = mine, .remote = theirs);
        for (struct ibv_wc wc = {.status = IBV_WC_GENERAL_ERR}; wc.status != IBV_WC_SUCCESS;)
            CHECK(!poll_once(e, &wc) || wc.status == IBV_WC_SUCCESS);
    }
    double elapsed = now() - start;
    barrier();
    CHECK_FILLED(region.bytes, length, 1);
    struct mlx5dv_mkey_err error;
    CHECK(!poll_once(e, &(struct ibv_wc){0}));
    CHECK(!wire || (!mlx5dv_mkey_check(key, &error) && error.err_type == MLX5DV_MKEY_NO_ERR));
    if (parent)
        report(elapsed / messages);
}

CASE(indirect_writes)
{
    stream(PIECES, NULL, 1, 0);
}

CASE(t10dif_512_writes)
{
    stream(1, T10_DIF(512, MLX5DV_SIG_T10DIF_CRC, .flags = MLX5DV_SIG_T10DIF_FLAG_REF_REMAP), 512, 8);
}

CASE(t10dif_4096_writes)
{
    stream(1, T10_DIF(4096, MLX5DV_SIG_T10DIF_CRC, .flags = MLX5DV_SIG_T10DIF_FLAG_REF_REMAP), 4096, 8);
}

CASE(crc32c_4096_writes)
{
    stream(1, CRC(4096, CRC32C, UINT32_MAX), 4096, 4);
}
