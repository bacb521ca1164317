/* dead_mount FOLDER SWITCH PROGRAM ARGUMENT...: runs PROGRAM from a FUSE mount on FOLDER, in a mount
 * namespace of its own. The mount answers nothing while the file SWITCH exists. */
#define _GNU_SOURCE 1
#include <errno.h>
#include <fcntl.h>
#include <linux/fuse.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

static int device, program;
static union {
    struct fuse_in_header header;
    char bytes[1 << 20];
} request;

static void answer(int error, const void *body, size_t size) {
    struct fuse_out_header header = {sizeof header + size, -error, request.header.unique};
    if (writev(device, (struct iovec[]){{&header, sizeof header}, {(void *)body, size}}, 2) < 0)
        perror("answer");
}

#define ANSWER(type, ...) answer(0, &(struct type){__VA_ARGS__}, sizeof(struct type))

static struct fuse_attr attributes(uint64_t node) {
    int type = node == FUSE_ROOT_ID ? S_IFDIR : S_IFREG;
    off_t size = lseek(program, 0, SEEK_END);
    return (struct fuse_attr){.ino = node, .size = size, .mode = type | 0755, .nlink = 1};
}

/* Every name is the program. Attributes are never cached, so each read asks for them. */
static void serve(const char *dead) {
    static char data[1 << 20];
    while (read(device, &request, sizeof request) > 0 || errno == ENOENT) {
        while (!access(dead, F_OK)) usleep(1000);
        struct fuse_read_in *wanted = (void *)(&request.header + 1);
        /* A file that is opened with O_SYNC bypasses the cache. */
        int direct = ((struct fuse_open_in *)wanted)->flags & O_SYNC ? FOPEN_DIRECT_IO : 0;
        switch (request.header.opcode) {
        case FUSE_INIT: ANSWER(fuse_init_out, 7, 23, .flags = FUSE_AUTO_INVAL_DATA | FUSE_ASYNC_READ); break;
        case FUSE_LOOKUP: ANSWER(fuse_entry_out, .nodeid = 2, .attr = attributes(2)); break;
        case FUSE_GETATTR: ANSWER(fuse_attr_out, .attr = attributes(request.header.nodeid)); break;
        case FUSE_OPEN: ANSWER(fuse_open_out, .open_flags = FOPEN_KEEP_CACHE | direct); break;
        case FUSE_STATFS: ANSWER(fuse_statfs_out, .st.bsize = 4096); break;
        case FUSE_READ: answer(0, data, pread(program, data, wanted->size, wanted->offset)); break;
        case FUSE_FLUSH: case FUSE_RELEASE: answer(0, NULL, 0); break;
        case FUSE_FORGET: case FUSE_BATCH_FORGET: case FUSE_INTERRUPT: break;
        default: answer(ENOSYS, NULL, 0);
        }
    }
}

int main(int count, char **arguments) {
    char options[128], path[4096];
    device = open("/dev/fuse", O_RDWR | O_CLOEXEC);
    program = open(arguments[3], O_RDONLY | O_CLOEXEC);
    snprintf(options, sizeof options, "fd=%d,rootmode=40000,user_id=0,group_id=0,allow_other", device);
    if (unshare(CLONE_NEWNS) || mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) ||
        mount("test", arguments[1], "fuse", 0, options))
        return perror("it needs FUSE"), 1;
    if (!fork()) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        serve(arguments[2]);
        _exit(0);
    }
    snprintf(path, sizeof path, "%s/program", arguments[1]);
    /* With all its pages in memory, the program runs on when the mount dies. */
    for (int file = open(path, O_RDONLY | O_CLOEXEC); read(file, &request, sizeof request) > 0;) continue;
    execv(path, arguments + 3);
    return perror(path), 1;
}
