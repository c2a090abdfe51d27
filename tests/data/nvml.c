/* Stands in for NVIDIA's management library. It reports the GPUs in STAND_IN_GPUS, such as "8.0 9.0".
   A GPU of "0.N" answers with the error N. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static int majors[16], minors[16], total;

int nvmlInit_v2(void) {
    const char* text = getenv("STAND_IN_GPUS");
    int used;
    for (total = 0; sscanf(text, "%d.%d%n", majors + total, minors + total, &used) == 2; text += used) total++;
    return 0;
}
int nvmlInit(void) { return nvmlInit_v2(); }
int nvmlInitWithFlags(unsigned flags) { return nvmlInit_v2(); }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned* count) { return *count = total, 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, intptr_t* device) {
    return *device = index + 1, majors[index] ? 0 : minors[index];
}
int nvmlDeviceGetCudaComputeCapability(intptr_t device, int* major, int* minor) {
    return *major = majors[device - 1], *minor = minors[device - 1], 0;
}
int nvmlDeviceGetUUID(intptr_t device, char* uuid, unsigned size) {
    return snprintf(uuid, size, "GPU-%d-0000", (int)device - 1), 0;
}
