/* A stand-in for libnvidia-ml.so.1, beneath the real pynvml.
 * FAKE_GPUS: how many. FAKE_CUDA: the driver's CUDA, as 12020. FAKE_INIT: what nvmlInit returns.
 * FAKE_MAJOR: the compute capability. FAKE_USED: GiB in use on GPU 0. FAKE_ECC: its uncorrected errors.
 * FAKE_LOST: the index of a GPU that is lost. FAKE_HANG: nvmlInit never returns. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { OK = 0, NOT_SUPPORTED = 3, GPU_IS_LOST = 15 };
#define GIB (1ULL << 30)

static int setting(const char *name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }
static int index_of(void *handle) { return (int)(size_t)handle - 1; }
static int answer(void *handle) { return index_of(handle) == setting("FAKE_LOST", -1) ? GPU_IS_LOST : OK; }

int nvmlInitWithFlags(unsigned flags) {
    while (setting("FAKE_HANG", 0)) sleep(1);
    return setting("FAKE_INIT", OK);
}
int nvmlShutdown(void) { return OK; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { return snprintf(text, size, "535.104.05"), OK; }
int nvmlSystemGetCudaDriverVersion(int *version) { return *version = setting("FAKE_CUDA", 12020), OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = setting("FAKE_GPUS", 2), OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **handle) { return *handle = (void *)(size_t)(index + 1), OK; }
int nvmlDeviceGetName(void *handle, char *text, unsigned size) { return snprintf(text, size, "Simulated A100"), OK; }
int nvmlDeviceGetCudaComputeCapability(void *handle, int *major, int *minor) { return *major = setting("FAKE_MAJOR", 8), *minor = 0, OK; }
int nvmlDeviceGetTemperature(void *handle, int sensor, unsigned *degrees) { return *degrees = 61, answer(handle); }
int nvmlDeviceGetUtilizationRates(void *handle, unsigned *rates) { return rates[0] = 97, answer(handle); }
int nvmlDeviceGetPowerUsage(void *handle, unsigned *milliwatts) { return NOT_SUPPORTED; }
int nvmlDeviceGetMemoryInfo(void *handle, unsigned long long *total_free_used) {
    total_free_used[0] = 80 * GIB;
    total_free_used[2] = GIB * (index_of(handle) ? index_of(handle) + 1 : setting("FAKE_USED", 1));
    total_free_used[1] = total_free_used[0] - total_free_used[2];
    return answer(handle);
}
int nvmlDeviceGetTotalEccErrors(void *handle, int type, int counter, unsigned long long *count) {
    return *count = index_of(handle) ? 0 : setting("FAKE_ECC", 0), answer(handle);
}
