/* Stands in for NVIDIA's driver. It takes any cubin, runs nothing, and records the last launch. */
#include <stdint.h>
#include <string.h>

#define HOST_POINTER 0xBAD0
#define FAILING_FUNCTION 13
#define NOT_INITIALIZED 3

struct attribute { int id, pad, value[16]; };
struct config { unsigned shape[7]; void* stream; struct attribute* attributes; unsigned count; };

/* A test sets the size of each parameter that the kernel would declare, ending with 0, and reads the rest. */
int sizes[256];
uint64_t launches, configuration[32], parameters[256];
static int started;

static int record(void* function, struct config* config, void** params) {
    memset(configuration, 0, sizeof configuration);
    memset(parameters, 0, sizeof parameters);
    for (int i = 0; i < 7; i++) configuration[i] = config->shape[i];
    configuration[7] = (uint64_t)config->stream, configuration[8] = (uint64_t)function;
    for (unsigned i = 0; i < config->count; i++) {
        configuration[9 + 2 * i] = config->attributes[i].id;
        configuration[10 + 2 * i] = config->attributes[i].value[0];
    }
    for (int i = 0; sizes[i]; i++) memcpy(parameters + i, params[i], sizes[i]);
    launches++;
    return function == (void*)FAILING_FUNCTION;
}
int cuLaunchKernelEx(struct config* config, void* function, void** params) { return record(function, config, params); }
int cuLaunchKernel(void* function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                   unsigned shared, void* stream, void** params) {
    return record(function, &(struct config){{gx, gy, gz, bx, by, bz, shared}, stream}, params);
}
int cuPointerGetAttribute(uint64_t* on_device, int attribute, uint64_t pointer) {
    return *on_device = pointer + 1, pointer == HOST_POINTER;
}
int cuModuleLoadData(void** module, const void* image) { return *module = module, memcmp(image, "\177ELF", 4) != 0; }
int cuModuleGetFunction(void** function) { return *function = function, 0; }
int cuCtxGetCurrent(void** context) { return *context = context, 0; }
int cuInit(void) { return started = 1, 0; }
int cuDeviceGetCount(int* count) { return *count = 1, started ? 0 : NOT_INITIALIZED; }
int cuDeviceGetAttribute(int* value) { return *value = 227 * 1024, 0; }
int cuFuncGetAttribute(int* value) { return *value = 1024, 0; }
int cuGetErrorString(int code, const char** text) { return *text = "the stand-in refused", 0; }
