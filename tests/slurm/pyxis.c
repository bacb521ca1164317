/* A stand-in for pyxis. Like pyxis, it moves a task into its container as the task starts, which is
 * before Slurm runs the task prolog. The variable IMAGE names the container's root, and HIDDEN a
 * folder that the job mounts over. */
#define _GNU_SOURCE 1
#include <sched.h>
#include <slurm/spank.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

SPANK_PLUGIN(pyxis, 1)

int slurm_spank_task_init(spank_t spank, int count, char **arguments) {
    char image[256], hidden[256] = "", command[1024];
    if (spank_getenv(spank, "IMAGE", image, sizeof image) != ESPANK_SUCCESS) return 0;
    spank_getenv(spank, "HIDDEN", hidden, sizeof hidden);
    snprintf(command, sizeof command, "%s %s %s", arguments[0], image, hidden);
    return unshare(CLONE_NEWNS) || system(command) || chroot(image) || chdir("/") ? -1 : 0;
}
