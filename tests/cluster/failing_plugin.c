/* A Slurm plugin that keeps node 1's task from starting, and logs that in the way that pyxis does. */

#include <string.h>

int spank_getenv(void *spank, const char *name, char *value, int size);
void slurm_error(const char *format, ...);

const char plugin_name[] = "failing";
const char plugin_type[] = "spank";
const unsigned int plugin_version = SLURM_VERSION;
const unsigned int spank_plugin_version = 1;

int slurm_spank_task_init(void *spank, int count, char **arguments)
{
    char node[16] = "";

    spank_getenv(spank, "SLURM_NODEID", node, sizeof node);
    if (strcmp(node, "1") != 0)
        return 0;
    slurm_error("pyxis: failed to import docker image");
    slurm_error("pyxis: printing enroot log file:");
    slurm_error("pyxis:     [ERROR] URL https://registry.example/v2 returned error code: 401 Unauthorized");
    slurm_error("pyxis: couldn't start container");
    return -1;
}
