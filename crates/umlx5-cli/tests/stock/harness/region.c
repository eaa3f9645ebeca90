/* The device and its memory regions. */
#include "verbs.h"

struct ibv_pd *default_pd;

struct ibv_pd *open_domain(void)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    CHECK(devices && devices[0]);
    struct ibv_context *context = ibv_open_device(devices[0]);
    CHECK(context);
    ibv_free_device_list(devices);
    struct ibv_pd *pd = ibv_alloc_pd(context);
    CHECK(pd);
    return pd;
}

void close_domain(struct ibv_pd *pd)
{
    struct ibv_context *context = pd->context;
    CHECK_EQ(ibv_dealloc_pd(pd), 0);
    CHECK_EQ(ibv_close_device(context), 0);
}

struct ibv_device_attr device_attributes(void)
{
    struct ibv_device_attr attr;
    CHECK_EQ(ibv_query_device(default_pd->context, &attr), 0);
    return attr;
}

struct ibv_port_attr port_attributes(void)
{
    struct ibv_port_attr attr;
    CHECK_EQ(ibv_query_port(default_pd->context, PORT, &attr), 0);
    return attr;
}

struct region region_over(struct ibv_pd *pd, void *bytes, size_t length, unsigned access)
{
    struct ibv_mr *mr = ibv_reg_mr(pd, bytes, length, access);
    CHECK(mr);
    return (struct region){.bytes = bytes, .length = length, .mr = mr};
}

struct region new_region(size_t length)
{
    uint8_t *bytes = malloc(length);
    CHECK(bytes);
    blank(bytes, length);
    return region_over(default_pd, bytes, length, FULL_ACCESS);
}

void free_region(struct region *region)
{
    CHECK_EQ(ibv_dereg_mr(region->mr), 0);
    free(region->bytes);
}

struct region shared(struct region region)
{
    region.peer = exposed(&region, 0);
    swap(&region.peer);
    return region;
}

struct ibv_sge local(const struct region *region, size_t offset, size_t length)
{
    return (struct ibv_sge){(uintptr_t)region->bytes + offset, length, region->mr->lkey};
}

struct ibv_sge exposed(const struct region *region, size_t offset)
{
    return (struct ibv_sge){(uintptr_t)region->bytes + offset, 0, region->mr->rkey};
}

struct ibv_sge remote(const struct region *region, size_t offset)
{
    return (struct ibv_sge){region->peer.addr + offset, 0, region->peer.lkey};
}

struct ibv_sge whole(const struct region *region)
{
    return local(region, 0, region->length);
}
