/* Signature keys, held to known values and to fields that are worked out here bit by bit. */
#include "offloads.h"

typedef const struct mlx5dv_sig_block_domain *domain;

static const size_t BLOCK_BYTES[] = {
    [MLX5DV_BLOCK_SIZE_512] = 512,   [MLX5DV_BLOCK_SIZE_520] = 520,   [MLX5DV_BLOCK_SIZE_4048] = 4048,
    [MLX5DV_BLOCK_SIZE_4096] = 4096, [MLX5DV_BLOCK_SIZE_4160] = 4160,
};

static uint64_t crc_from_the_top(const uint8_t *bytes, size_t length, int width, uint64_t polynomial, uint64_t crc)
{
    for (size_t bit = 0; bit < 8 * length; bit++)
        crc = crc << 1 ^ ((crc >> (width - 1) ^ bytes[bit / 8] >> (7 - bit % 8)) & 1 ? polynomial : 0);
    return crc;
}

static uint64_t crc_from_the_bottom(const uint8_t *bytes, size_t length, uint64_t polynomial, uint64_t crc)
{
    for (size_t bit = 0; bit < 8 * length; bit++)
        crc = crc >> 1 ^ ((crc ^ bytes[bit / 8] >> bit % 8) & 1 ? polynomial : 0);
    return crc;
}

static uint16_t ip_checksum(const uint8_t *bytes, size_t length, uint32_t sum)
{
    for (size_t i = 0; i < length; i += 2) {
        sum += bytes[i] << 8 | bytes[i + 1];
        sum = (sum & 0xffff) + (sum >> 16);
    }
    return ~sum;
}

/* Writes the field that follows block `index`, and returns its size. */
static size_t put_field(domain d, size_t index, const uint8_t *block, uint8_t *place)
{
    size_t length = BLOCK_BYTES[d->block_size], size = 8;
    uint64_t field;
    if (d->sig_type == MLX5DV_SIG_TYPE_T10DIF) {
        const struct mlx5dv_sig_t10dif *dif = d->sig.dif;
        uint64_t guard = dif->bg_type == MLX5DV_SIG_T10DIF_CRC
                             ? crc_from_the_top(block, length, 16, 0x8bb7, dif->bg)
                             : ip_checksum(block, length, dif->bg);
        uint32_t reference = dif->ref_tag + (dif->flags & MLX5DV_SIG_T10DIF_FLAG_REF_REMAP ? index : 0);
        field = htobe64(guard << 48 | (uint64_t)dif->app_tag << 32 | reference);
    } else if (d->sig.crc->type == MLX5DV_SIG_CRC_TYPE_CRC32) {
        field = htobe32(~crc_from_the_top(block, length, 32, 0x04c11db7, d->sig.crc->seed)), size = 4;
    } else if (d->sig.crc->type == MLX5DV_SIG_CRC_TYPE_CRC32C) {
        field = ~crc_from_the_bottom(block, length, 0x82f63b78, d->sig.crc->seed), size = 4;
    } else {
        field = ~crc_from_the_bottom(block, length, 0x9a6c9329ac4bc9b5, d->sig.crc->seed);
    }
    memcpy(place, &field, size);
    return size;
}

/* Lays `length` bytes of data out as `d` has them, and returns how many that makes. */
static size_t lay_out(domain d, const uint8_t *data, size_t length, uint8_t *image)
{
    size_t block = d ? BLOCK_BYTES[d->block_size] : SIZE_MAX, made = 0, index = 0;
    for (; length >= block; length -= block, data += block) {
        memcpy(image + made, data, block);
        made += block + put_field(d, index++, data, image + made + block);
    }
    memcpy(image + made, data, length);
    return made + length;
}

/* A key over `memory`, and plain memory for what is on the wire. */
struct rig {
    struct endpoint *e, *peer;
    struct mlx5dv_mkey *key;
    struct region memory, wire;
};

static struct rig new_rig(size_t length, uint32_t create_flags)
{
    default_pd = open_devx_domain();
    struct rig rig = {key_endpoint(create_flags), new_endpoint(), new_key(default_pd, 3, true),
                      new_region(length), new_region(length)};
    connect_locally(rig.e, rig.peer);
    return rig;
}

/* The pieces lie in order, but through two keys, and they end in the middle of blocks. */
static void configure(struct rig *rig, size_t length, const struct mlx5dv_sig_block_attr *signatures)
{
    struct region again = region_over(default_pd, rig->memory.bytes, length, FULL_ACCESS | IBV_ACCESS_ON_DEMAND);
    struct ibv_sge pieces[] = {local(&rig->memory, 0, 100), local(&again, 100, 200),
                               local(&rig->memory, 300, length - 300)};
    configure_key(rig->e, rig->key, pieces, COUNT(pieces), signatures);
}

static struct ibv_sge through_key(struct rig *rig, size_t length)
{
    return (struct ibv_sge){0, length, rig->key->lkey};
}

/* Moves `length` bytes of the wire out of the key or into it, in one of three ways. */
static void move(struct rig *rig, bool outwards, int way, size_t length)
{
    struct ibv_sge key = through_key(rig, length), plain = local(&rig->wire, 0, length);
    if (way == 0) {
        perform(rig->e, outwards ? WRITE : READ, .local = key, .remote = exposed(&rig->wire, 0));
    } else if (way == 1) {
        perform(rig->peer, outwards ? READ : WRITE, .local = plain, .remote = key);
    } else {
        post_receive(outwards ? rig->peer : rig->e, 0, outwards ? plain : key);
        perform(outwards ? rig->e : rig->peer, SEND, .local = outwards ? key : plain);
        CHECK_EQ(expect_success(outwards ? rig->peer : rig->e).byte_len, length);
    }
}

static struct mlx5dv_mkey_err verdict(struct rig *rig)
{
    struct mlx5dv_mkey_err error;
    CHECK(!poll_once(rig->e, &(struct ibv_wc){0}));
    CHECK_EQ(mlx5dv_mkey_check(rig->key, &error), 0);
    return error;
}

/* The first is in RFC 3720's byte order, and all but the checksum are what ConnectX cards are
 * expected to make of 512 bytes of 0xa5. */
SOLO_CASE(fields_have_their_known_values)
{
    struct { domain kind; const char *field; size_t size; } known[] = {
        {CRC(512, CRC32C, UINT32_MAX), "\x7d\x15\xe5\x7b", 4},
        {CRC(512, CRC32C, 0), "\x42\x07\xe6\xb4", 4},
        {CRC(512, CRC32, 0), "\x69\x9a\xca\x21", 4},
        {CRC(512, CRC64_XP10, 0), "\x8c\x8a\xdb\x45\x0c\xce\x85\xaa", 8},
        {T10_DIF(512, MLX5DV_SIG_T10DIF_CRC, 0, 0x1234, 0x56789abc), "\x9e\xc6\x12\x34\x56\x78\x9a\xbc", 8},
        {T10_DIF(512, MLX5DV_SIG_T10DIF_CRC, 0xffff, 1, 2), "\xec\x7d\0\1\0\0\0\2", 8},
        {T10_DIF(512, MLX5DV_SIG_T10DIF_CSUM, 0, 1, 2), "\x5a\x5a\0\1\0\0\0\2", 8},
    };
    struct rig rig = new_rig(PAGE, 0);
    memset(rig.memory.bytes, 0xa5, PAGE);
    for (size_t i = 0; i < COUNT(known); i++) {
        note("field %zu", i);
        configure(&rig, 512, SIGNATURES(.wire = known[i].kind));
        move(&rig, true, 0, 512 + known[i].size);
        CHECK_SAME(rig.wire.bytes, rig.memory.bytes, 512);
        CHECK_SAME(rig.wire.bytes + 512, (const uint8_t *)known[i].field, known[i].size);
    }
    complete(rig.peer, IBV_WC_REM_ACCESS_ERR, READ, .local = local(&rig.wire, 0, 521), .remote = through_key(&rig, 0));
}

/* Each takes several packets, which end in the middle of blocks. */
SOLO_CASE(every_pair_of_domains_in_every_direction)
{
    enum { DATA = 33 * 4096 };
    domain kinds[] = {
        NULL,
        T10_DIF(512, MLX5DV_SIG_T10DIF_CRC, 0, 7, 0xfffffffe, MLX5DV_SIG_T10DIF_FLAG_REF_REMAP),
        T10_DIF(512, MLX5DV_SIG_T10DIF_CSUM, 0xffff, 7, 9),
        T10_DIF(4160, MLX5DV_SIG_T10DIF_CRC, 0xffff, 8, 9, MLX5DV_SIG_T10DIF_FLAG_REF_REMAP),
        CRC(520, CRC32, UINT32_MAX),
        CRC(4096, CRC32C, UINT32_MAX),
        CRC(4048, CRC64_XP10, UINT64_MAX),
    };
    struct rig rig = new_rig(2 * DATA, 0);
    static uint8_t data[DATA], images[COUNT(kinds)][2 * DATA];
    size_t lengths[COUNT(kinds)];
    fill(data, DATA, 1);
    for (size_t i = 0; i < COUNT(kinds); i++)
        lengths[i] = lay_out(kinds[i], data, DATA, images[i]);

    for (size_t pair = 0; pair < COUNT(kinds) * COUNT(kinds); pair++) {
        size_t memory = pair / COUNT(kinds), wire = pair % COUNT(kinds);
        configure(&rig, lengths[memory], pair ? SIGNATURES(.mem = kinds[memory], .wire = kinds[wire]) : NULL);
        for (int way = 0; way < 3; way++) {
            note("memory %zu, wire %zu, way %d", memory, wire, way);
            blank(rig.memory.bytes, 2 * DATA);
            memcpy(rig.wire.bytes, images[wire], lengths[wire]);
            move(&rig, false, way, lengths[wire]);
            CHECK_SAME(rig.memory.bytes, images[memory], lengths[memory]);
            CHECK_BLANK(rig.memory.bytes + lengths[memory], 16);
            blank(rig.wire.bytes, 2 * DATA);
            move(&rig, true, way, lengths[wire]);
            CHECK_SAME(rig.wire.bytes, images[wire], lengths[wire]);
            CHECK_EQ(verdict(&rig).err_type, MLX5DV_MKEY_NO_ERR);
        }
    }
}

SOLO_CASE(the_first_bad_field_is_reported)
{
    enum { BLOCKS = 200, BAD = 150 * 520 };
    domain dif = T10_DIF(512, MLX5DV_SIG_T10DIF_CRC, 0, 0x1234, 1000,
                         MLX5DV_SIG_T10DIF_FLAG_REF_REMAP | MLX5DV_SIG_T10DIF_FLAG_APP_ESCAPE);
    struct { size_t byte; enum mlx5dv_mkey_err_type type; uint64_t right, wrong; } flaws[] = {
        {513, MLX5DV_MKEY_SIG_BLOCK_BAD_GUARD, 0x9ec6, 0x9ec7},
        {514, MLX5DV_MKEY_SIG_BLOCK_BAD_APPTAG, 0x1234, 0x1334},
        {519, MLX5DV_MKEY_SIG_BLOCK_BAD_REFTAG, 1150, 1151},
    };
    struct rig rig = new_rig(BLOCKS * 520, 0);
    static uint8_t data[BLOCKS * 512];
    memset(data, 0xa5, sizeof data);
    for (size_t i = 0; i < 6 * COUNT(flaws); i++) {
        note("try %zu", i);
        bool in_memory = i / 3 % 2;
        uint8_t *image = in_memory ? rig.memory.bytes : rig.wire.bytes;
        struct mlx5dv_sig_block_attr *signatures = SIGNATURES(.mem = in_memory ? dif : NULL, .wire = in_memory ? NULL : dif);
        size_t signed_length = lay_out(dif, data, sizeof data, image);
        size_t memory = in_memory ? signed_length : sizeof data, wire = in_memory ? sizeof data : signed_length;
        image[BAD + flaws[i / 6].byte] ^= 1;
        image[BAD + 520] ^= 1;
        configure(&rig, memory, signatures);
        move(&rig, in_memory, i % 3, wire);
        struct mlx5dv_mkey_err error = verdict(&rig);
        CHECK_EQ(error.err_type, flaws[i / 6].type);
        CHECK_EQ(error.err.sig.offset, BAD);
        CHECK_EQ(error.err.sig.actual_value, flaws[i / 6].right);
        CHECK_EQ(error.err.sig.expected_value, flaws[i / 6].wrong);

        /* The mask hides one flaw, and the escape the other. */
        signatures->check_mask = ~(0x80 >> (flaws[i / 6].byte - 512));
        memset(image + BAD + 520 + 514, 0xff, 2);
        configure(&rig, memory, signatures);
        move(&rig, in_memory, i % 3, wire);
        CHECK_EQ(verdict(&rig).err_type, MLX5DV_MKEY_NO_ERR);
    }
}

/* Each byte is a message of its own, so the field arrives in eight parts. */
SOLO_CASE(a_field_may_come_in_parts_and_be_copied)
{
    domain dif = T10_DIF(512, MLX5DV_SIG_T10DIF_CRC, 0, 1, 2);
    struct rig rig = new_rig(PAGE, 0);
    uint8_t data[512];
    fill(data, sizeof data, 1);
    lay_out(dif, data, sizeof data, rig.wire.bytes);
    rig.wire.bytes[515] = 77;
    configure(&rig, 520, SIGNATURES(.mem = dif, .wire = dif, .check_mask = 0xcf));
    for (size_t i = 0; i < 520; i++)
        perform(rig.peer, WRITE, .local = local(&rig.wire, i, 1), .remote = {i, 0, rig.key->rkey});
    CHECK_SAME(rig.memory.bytes, rig.wire.bytes, 520);
    CHECK_EQ(verdict(&rig).err_type, MLX5DV_MKEY_NO_ERR);
}

SOLO_CASE(pipelining_stops_before_the_reply)
{
    domain crc = CRC(512, CRC32C, UINT32_MAX);
    struct rig rig = new_rig(PAGE, MLX5DV_QP_CREATE_SIG_PIPELINING);
    for (int reads = 0; reads <= 1; reads++) {
        configure(&rig, 516, reads ? SIGNATURES(.wire = crc) : SIGNATURES(.mem = crc));
        post_receive(rig.peer, 0, local(&rig.wire, 1024, 8));
        struct request requests[] = {
            REQUEST(reads ? READ : WRITE, .local = through_key(&rig, reads ? 516 : 512),
                    .remote = exposed(&rig.wire, 0), .unsignalled = true),
            REQUEST(IBV_WR_SEND_WITH_IMM, .id = 1, .immediate = 1, .flags = IBV_SEND_FENCE),
        };
        post_batch(rig.e, requests, COUNT(requests));
        expect_event(IBV_EVENT_SQ_DRAINED, rig.e->qp);
        expect_nothing(rig.peer);
        CHECK_EQ(verdict(&rig).err_type, MLX5DV_MKEY_SIG_BLOCK_BAD_GUARD);
        CHECK_EQ(mlx5dv_qp_cancel_posted_send_wrs(dv_of(rig.e), 1), 1);
        post(rig.e, IBV_WR_SEND_WITH_IMM, .id = 2, .immediate = 2);
        struct ibv_qp_attr resume = {.qp_state = IBV_QPS_RTS, .cur_qp_state = IBV_QPS_SQD};
        CHECK_EQ(ibv_modify_qp(rig.e->qp, &resume, IBV_QP_STATE | IBV_QP_CUR_STATE), 0);
        CHECK_EQ(expect_success(rig.e).wr_id, 1);
        CHECK_EQ(expect_success(rig.e).wr_id, 2);
        CHECK_EQ(be32toh(expect_success(rig.peer).imm_data), 2);
    }
}
