/* The device's files are found by whichever libc call a program uses, and its counters count. */
#include "verbs.h"

#include <dirent.h>
#include <fcntl.h>
#include <ftw.h>
#include <glob.h>
#include <ifaddrs.h>
#include <limits.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#define CARD "/sys/class/infiniband/mlx5_0"

static char *line_at(int directory, const char *path)
{
    static char line[128];
    note("%s", path);
    int fd = openat(directory, path, O_RDONLY);
    CHECK(fd >= 0);
    ssize_t length = read(fd, line, sizeof line);
    CHECK(length > 0 && line[length - 1] == '\n' && !close(fd));
    line[length - 1] = 0;
    return line;
}

#define CHECK_LINE(directory, path, wanted) CHECK(!strcmp(line_at(directory, path), wanted))

SOLO_CASE(relative_paths_lead_in_and_out)
{
    int root = open("/", O_PATH), class = open("/sys/class", O_PATH), card = open(CARD, O_PATH);
    CHECK_LINE(root, "sys/class/infiniband/mlx5_0/node_type", "1: CA");
    CHECK_LINE(class, "net/../infiniband/mlx5_0/../mlx5_0/node_type", "1: CA");
    CHECK_LINE(card, "device/vendor", "0x15b3");
    CHECK_LINE(card, "../../../../../class/net/lo/ifindex", "1");

    struct statx status;
    CHECK(!statx(class, "infiniband/mlx5_0", AT_SYMLINK_NOFOLLOW, STATX_TYPE, &status));
    CHECK(S_ISLNK(status.stx_mode));
    CHECK(!chdir("/sys/class") && !chdir("infiniband"));
    CHECK_LINE(AT_FDCWD, "../infiniband_verbs/uverbs0/ibdev", "mlx5_0");
    char path[PATH_MAX];
    CHECK(!strcmp(realpath("mlx5_0/device", path), "/sys/devices/pci75f5:00/75f5:00:00.0"));
    CHECK_LINE(AT_FDCWD, strcat(path, "/vendor"), "0x15b3");
    CHECK(!chdir("..") && !strcmp(getcwd(path, sizeof path), "/sys/class"));

    CHECK(access(CARD "/missing/../node_type", F_OK) == -1 && errno == ENOENT);
    CHECK(open(CARD "/node_desc", O_WRONLY) == -1 && errno == EACCES);
}

static int is_wanted(const struct dirent *entry)
{
    return !strcmp(entry->d_name, "infiniband") || !strcmp(entry->d_name, "net");
}

SOLO_CASE(listings_show_the_device)
{
    DIR *stream = opendir("/sys/class");
    for (int pass = 0; pass < 2; pass++, rewinddir(stream)) {
        int found = 0;
        for (struct dirent *entry; errno = 0, entry = readdir(stream);)
            found += is_wanted(entry) && entry->d_type == DT_DIR;
        CHECK(found == 2 && !readdir(stream) && !errno);
    }
    CHECK(!closedir(stream));

    struct dirent **list;
    CHECK_EQ(scandir("/sys/class", &list, is_wanted, alphasort), 2);
    CHECK(!strcmp(list[0]->d_name, "infiniband") && !strcmp(list[1]->d_name, "net"));
    CHECK_EQ(scandir(CARD "/ports", &list, NULL, alphasort), 3);

    glob_t found;
    CHECK_EQ(glob("/sys/class/inf*band/*/ports/*/rate", 0, NULL, &found), 0);
    CHECK_EQ(glob("/dev/inf*/uverbs?", GLOB_APPEND, NULL, &found), 0);
    CHECK(found.gl_pathc == 2 && !strcmp(found.gl_pathv[0], CARD "/ports/1/rate"));
    CHECK(!strcmp(found.gl_pathv[1], "/dev/infiniband/uverbs0"));
}

static int find_rate(const char *path, const struct stat *status, int kind, struct FTW *place)
{
    CHECK(!strncmp(path, CARD "/ports", strlen(CARD "/ports")));
    bool found = kind == FTW_F && S_ISREG(status->st_mode) && !strcmp(path + place->base, "rate");
    return found ? 10 + place->level : 0;
}

static int find_lid(const char *path, const struct stat *status, int kind)
{
    return kind == FTW_F && status->st_size && !strcmp(path, CARD "/ports/1/lid");
}

SOLO_CASE(tree_walks_show_the_device)
{
    CHECK_EQ(nftw(CARD "/ports/", find_rate, 4, FTW_PHYS), 12);
    CHECK_EQ(ftw(CARD "/ports", find_lid, 4), 1);
}

SOLO_CASE(the_interface_has_an_address)
{
    glob_t found;
    CHECK(!glob(CARD "/device/net/*", 0, NULL, &found) && found.gl_pathc == 1);
    char *name = basename(found.gl_pathv[0]);
    CHECK_LINE(AT_FDCWD, CARD "/ports/1/gid_attrs/ndevs/0", name);
    struct ifaddrs *entry;
    CHECK(!getifaddrs(&entry));
    while (entry && (strcmp(entry->ifa_name, name) || entry->ifa_addr->sa_family != AF_INET))
        entry = entry->ifa_next;
    CHECK(entry);
}

CASE(counters_count_words_and_packets)
{
    struct endpoint *e = connected();
    struct region region = shared(new_region(MIB));
    if (!parent)
        return;
    int counters = open(CARD "/ports/1/counters", O_PATH);
    for (size_t round = 1; round <= 3; round++) {
        perform(e, WRITE, .local = whole(&region), .remote = remote(&region, 0));
        CHECK_EQ(atol(line_at(counters, "port_xmit_data")), round * MIB / 4);
        CHECK_EQ(atol(line_at(AT_FDCWD, CARD "/ports/1/counters/port_rcv_data")), round * MIB / 4);
        CHECK(atol(line_at(counters, "port_xmit_packets")) >= (long)round);
        CHECK(atol(line_at(counters, "port_rcv_packets")) >= (long)round);
    }
    CHECK_LINE(counters, "port_rcv_errors", "0");
}
