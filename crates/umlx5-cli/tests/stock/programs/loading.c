/* Reaches the device through an rdma-core that it loads itself, with the flags that it is given. */
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>

#define CALL(name, ...) ((typeof(&name))dlsym(library, #name))(__VA_ARGS__)

int main(int argc, char **argv)
{
    int flags = RTLD_NOW | (argc > 1 ? atoi(argv[1]) : 0);
    void *library = dlopen("libibverbs.so.1", flags);
    struct ibv_device **devices = library ? CALL(ibv_get_device_list, NULL) : NULL;
    struct ibv_context *context = devices && *devices ? CALL(ibv_open_device, *devices) : NULL;
    struct ibv_cq *cq = context ? CALL(ibv_create_cq, context, 8, NULL, NULL, 0) : NULL;
    struct ibv_wc wc;
    if (!cq || ibv_poll_cq(cq, 1, &wc) || CALL(ibv_destroy_cq, cq))
        return 1;
    puts(context->device->name);
    return CALL(ibv_close_device, context) || dlclose(library);
}
