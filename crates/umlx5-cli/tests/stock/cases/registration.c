/* The paths of ibv_reg_mr, re-registration, and the capabilities that decide both. */
#include "loopback.h"

#include <sys/mman.h>

#define READ_WRITE (PROT_READ | PROT_WRITE)

static struct ibv_mr *register_pages(size_t count)
{
    return region_over(default_pd, map_pages(count * PAGE, READ_WRITE), count * PAGE, FULL_ACCESS).mr;
}

static void check_covers(struct ibv_mr *mr, uint8_t *bytes, size_t length)
{
    CHECK_REACHES(mr->pd, mr->rkey, bytes);
    CHECK_REACHES(mr->pd, mr->rkey, bytes + length - 8);
    CHECK_SHUT(mr->pd, mr->rkey, bytes + length - 7);
}

/* Makes a region for each count in $PAGES, and runs $COMMAND while they live. */
SOLO_CASE(regions_held_for_a_command)
{
    char *counts = getenv("PAGES") ?: "1 513 131073";
    for (size_t count; (count = strtoul(counts, &counts, 10));) {
        note("%zu pages", count);
        struct ibv_mr *mr = register_pages(count);
        check_covers(mr, mr->addr, mr->length);
    }
    if (getenv("COMMAND"))
        CHECK_EQ(system(getenv("COMMAND")), 0);
}

/* Reads a field of the general capabilities, at its place in Linux's mlx5_ifc.h. */
static unsigned capability(struct ibv_pd *pd, const char *name, unsigned offset, unsigned width)
{
    uint32_t query[4] = {htobe32(0x100 << 16), htobe32(1)}, answer[4 + 1024];
    CHECK_EQ(mlx5dv_devx_general_cmd(pd->context, query, sizeof query, answer, sizeof answer), 0);
    unsigned value = be32toh(answer[4 + offset / 32]) << offset % 32 >> (32 - width);
    if (getenv("EXPECTED_NAME") && !strcmp(getenv("EXPECTED_NAME"), name)) {
        CHECK_EQ(value, atoi(getenv("EXPECTED_VALUE")));
        unsetenv("EXPECTED_NAME");
    }
    return value;
}

static bool can_page(void *bytes, size_t length)
{
    struct ibv_mr *mr = ibv_reg_mr(default_pd, bytes, length, FULL_ACCESS | IBV_ACCESS_ON_DEMAND);
    CHECK(mr || errno == EINVAL);
    return mr && !ibv_dereg_mr(mr);
}

static bool can_make_key(struct ibv_pd *pd, uint16_t entries)
{
    struct mlx5dv_mkey_init_attr attr = {pd, MLX5DV_MKEY_INIT_ATTR_FLAGS_INDIRECT, entries};
    struct mlx5dv_mkey *key = mlx5dv_create_mkey(&attr);
    return key && !mlx5dv_destroy_mkey(key);
}

/* libmlx5 always puts the atomic right in the mask of a bind. */
static enum ibv_wc_status bind_a_window(void)
{
    uint8_t *bytes = map_pages(PAGE, READ_WRITE);
    struct ibv_mr *mr = region_over(default_pd, bytes, PAGE, FULL_ACCESS | IBV_ACCESS_MW_BIND).mr;
    struct ibv_mw_bind bind = {0, IBV_SEND_SIGNALED, {mr, (uintptr_t)bytes, PAGE, REMOTE_ACCESS}};
    struct endpoint *e = new_endpoint();
    connect_locally(e, e);
    struct ibv_mw *window = ibv_alloc_mw(default_pd, IBV_MW_TYPE_1);
    CHECK(window);
    CHECK_EQ(ibv_bind_mw(e->qp, window, &bind), 0);
    return next_completion(e).status;
}

SOLO_CASE(capabilities_are_reported_and_enforced)
{
    struct ibv_pd *pd = open_devx_domain();
    unsigned log_keys = capability(pd, "log_max_mkey", 0xea, 6);
    bool extended = capability(pd, "umr_extended_translation_offset", 0x118, 1);
    unsigned log_list = capability(pd, "log_max_klm_list_size", 0x11a, 6);
    bool loads_pages = !capability(pd, "umr_modify_entity_size_disabled", 0x207, 1);
    bool sets_atomic = !capability(pd, "umr_modify_atomic_disabled", 0x208, 1);
    bool indirect = !capability(pd, "umr_indirect_mkey_disabled", 0x209, 1);
    bool atomic = capability(pd, "atomic", 0x21e, 1);
    bool pages = capability(pd, "pg", 0x227, 1) && loads_pages;
    CHECK(!getenv("EXPECTED_NAME"));

    struct ibv_device_attr_ex attr;
    CHECK_EQ(ibv_query_device_ex(pd->context, NULL, &attr), 0);
    CHECK_EQ(attr.orig_attr.atomic_cap != IBV_ATOMIC_NONE, atomic);
    CHECK_EQ(attr.orig_attr.max_mw != 0, indirect);
    CHECK_EQ(attr.orig_attr.max_mr, 1 << log_keys);
    CHECK_EQ(!!(attr.odp_caps.general_caps & IBV_ODP_SUPPORT), pages);

    uint8_t *bytes = map_pages(512 * MIB, READ_WRITE);
    CHECK_EQ(can_page(bytes, 256 * MIB), pages);
    CHECK_EQ(can_page(bytes, 256 * MIB + 1), pages && extended);
    /* The firmware makes such a key even where no UMR could load it. */
    CHECK(can_make_key(pd, 8));
    CHECK_EQ(can_make_key(pd, 9), log_list > 3);
    if (indirect)
        CHECK_EQ(bind_a_window(), sets_atomic ? IBV_WC_SUCCESS : IBV_WC_MW_BIND_ERR);
    else
        CHECK_REFUSED(ibv_alloc_mw(pd, IBV_MW_TYPE_1), EOPNOTSUPP);

    /* Cached keys make way, so all but the driver's own one can be had. */
    unsigned made = 0;
    while (made < 100 && ibv_reg_mr(pd, bytes, PAGE, 0))
        made++;
    CHECK_EQ(made, log_keys > 6 ? 100 : (1 << log_keys) - 1);
    CHECK(made == 100 || errno == ENOMEM);
}

static void move_region(struct ibv_mr *mr, void *bytes, size_t length)
{
    CHECK_EQ(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, bytes, length, 0), 0);
}

static void change_rights(struct ibv_mr *mr, int access)
{
    CHECK_EQ(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, access), 0);
}

SOLO_CASE(reregistering_rights_domain_and_memory)
{
    struct ibv_mr *mr = register_pages(1);
    uint32_t rkey = mr->rkey;
    uint8_t *first = mr->addr, *second = map_pages(2 * PAGE, READ_WRITE);
    change_rights(mr, IBV_ACCESS_REMOTE_READ);
    CHECK_SHUT(default_pd, rkey, first);
    change_rights(mr, FULL_ACCESS);
    check_covers(mr, first, PAGE);

    move_region(mr, second, 2 * PAGE);
    CHECK_SHUT(default_pd, rkey, first);
    check_covers(mr, second, 2 * PAGE);

    struct ibv_pd *other = ibv_alloc_pd(default_pd->context);
    CHECK_EQ(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_PD, other, NULL, 0, 0), 0);
    CHECK_SHUT(default_pd, rkey, second);
    CHECK_REACHES(other, rkey, second);
    CHECK_EQ(ibv_dealloc_pd(other), EBUSY);
}

SOLO_CASE(reregistering_past_what_the_key_holds)
{
    struct ibv_mr *mr = register_pages(1);
    uint32_t old_key = mr->rkey;
    uint8_t *first = mr->addr, *second = map_pages(64 * MIB, READ_WRITE);
    move_region(mr, second, 64 * MIB);
    CHECK_SHUT(default_pd, old_key, first);
    CHECK_SHUT(default_pd, old_key, second);
    check_covers(mr, second, 64 * MIB);
}

/* Only a change of translation takes the pages that are there now. */
SOLO_CASE(reregistering_memory_that_was_mapped_again)
{
    struct ibv_mr *mr = register_pages(1);
    uint8_t *bytes = mr->addr;
    CHECK(mmap(bytes, PAGE, READ_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == bytes);
    change_rights(mr, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
    CHECK_SHUT(default_pd, mr->rkey, bytes);
    move_region(mr, bytes, PAGE);
    check_covers(mr, bytes, PAGE);
}
