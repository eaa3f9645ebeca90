/* Opens the device, and then has a child that does nothing but say that it is there. */
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <unistd.h>

int main(void)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    if (!devices || !devices[0] || !ibv_open_device(devices[0]))
        return 1;
    if (fork() == 0)
        creat("forked", 0600);
    pause();
}
