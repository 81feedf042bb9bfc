/* A libnvidia-ml.so.1 with one GPU. Its state is one small file per value in $NVML_STUB_DIR, so
 * that it is shared between processes and a test can read or change it. driver.py lists the values. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

enum {
    SUCCESS = 0, UNINITIALIZED = 1, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NO_PERMISSION = 4,
    NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, FUNCTION_NOT_FOUND = 13, GPU_IS_LOST = 15, DEPRECATED = 26
};
enum { MEMORY_CLOCK = 2, CLOCK_STEP_MHZ = 15, POWER_INSTANT = 186, PSTATE_UNKNOWN = 32, PCI_BUS = 0x3B };
enum { NEIGHBOUR_BUS = 0x1A };

typedef void *Device;
typedef struct { char legacy[16]; unsigned domain, bus, device, device_id, subsystem; char bus_id[32]; } PciInfo;
typedef struct { unsigned pid; uint64_t memory_bytes; unsigned gpu_instance, compute_instance; } Process;
typedef struct { unsigned id, scope; int64_t timestamp_us, latency_us; int type, result; uint64_t value; } Field;

#define TRY(call) do { int result = (call); if (result != SUCCESS) return result; } while (0)

/* A second GPU, which only reports its identity, and two MIG instances of the first. */
#define NEIGHBOUR ((Device)-1)
#define FIRST_MIG_INSTANCE ((Device)-2)
#define SECOND_MIG_INSTANCE ((Device)-3)

/* No real driver exports this. */
const int ramp_study_nvml_stub = 1;

static pthread_mutex_t session_mutex = PTHREAD_MUTEX_INITIALIZER;
static int sessions;
static int client_file = -1;
static uintptr_t handle_generation = 1;

/* State */

static char *get_path(const char *name, char *path) {
    snprintf(path, PATH_MAX, "%s/%s", getenv("NVML_STUB_DIR"), name);
    return path;
}

static int open_state(const char *name, int flags) {
    char path[PATH_MAX];
    int file = open(get_path(name, path), flags | O_CLOEXEC, 0644);
    if (file < 0) abort();
    return file;
}

static int get_text(const char *name, char *text, unsigned size) {
    int file = open_state(name, O_RDONLY);
    ssize_t length = read(file, text, size - 1);
    close(file);
    if (length < 0) abort();
    text[length] = 0;
    return SUCCESS;
}

static unsigned get(const char *name) {
    char text[16];
    get_text(name, text, sizeof text);
    return atoi(text);
}

static void put(const char *name, unsigned value) {
    char staged[32], from[PATH_MAX], to[PATH_MAX];
    snprintf(staged, sizeof staged, "staged-%d", getpid());
    int file = open_state(staged, O_WRONLY | O_CREAT | O_TRUNC);
    dprintf(file, "%u", value);
    close(file);
    rename(get_path(staged, from), get_path(name, to));
}

static void reset_app_clocks(void) {
    put("app_memory_mhz", get("max_memory_mhz"));
    put("app_sm_mhz", get("default_app_sm_mhz"));
    put("auto_boost", 1);
}

/* Flags that the fake launcher sets. Each is a file lock, so it ends with its descriptor or its process. */

int stub_set_flag(const char *name) {
    int file = open_state(name, O_RDONLY | O_CREAT);
    if (fcntl(file, F_OFD_SETLK, &(struct flock){.l_type = F_RDLCK})) abort();
    return file;
}

static int is_flag_set(const char *name) {
    struct flock probe = {.l_type = F_WRLCK};
    int file = open_state(name, O_RDONLY | O_CREAT);
    if (fcntl(file, F_OFD_GETLK, &probe)) abort();
    close(file);
    return probe.l_type != F_UNLCK;
}

/* Clients. Each holds a shared lock, which the kernel releases even when the client is killed. */

static void attach(void) {
    int mutex = open_state("mutex", O_RDONLY);
    flock(mutex, LOCK_EX);
    client_file = open_state("clients", O_RDONLY);
    int first = flock(client_file, LOCK_EX | LOCK_NB) == 0;
    if (first && !get("persistence")) {
        reset_app_clocks();
        if (!get("lock_outlives_clients")) put("locked_mhz", 0);
    }
    flock(client_file, LOCK_SH);
    close(mutex);
}

static int check(Device device) {
    if (!sessions) return UNINITIALIZED;
    if (get("lost")) return GPU_IS_LOST;
    return (uintptr_t)device == handle_generation ? SUCCESS : INVALID_ARGUMENT;
}

static int get_handle(int matches, Device *device) {
    if (!sessions) return UNINITIALIZED;
    if (!matches) return NOT_FOUND;
    if (get("lost")) return GPU_IS_LOST;
    pthread_mutex_lock(&session_mutex);
    if (client_file < 0) attach();
    pthread_mutex_unlock(&session_mutex);
    *device = (Device)handle_generation;
    return SUCCESS;
}

int nvmlInitWithFlags(unsigned flags) {
    pthread_mutex_lock(&session_mutex);
    sessions++;
    pthread_mutex_unlock(&session_mutex);
    return SUCCESS;
}

int nvmlShutdown(void) {
    if (!sessions) return UNINITIALIZED;
    pthread_mutex_lock(&session_mutex);
    if (--sessions == 0 && client_file >= 0) {
        close(client_file);
        client_file = -1;
    }
    pthread_mutex_unlock(&session_mutex);
    return SUCCESS;
}

const char *nvmlErrorString(int result) { return result == DEPRECATED ? "Deprecated" : "Stub error"; }

/* Identity */

int nvmlSystemGetDriverVersion(char *text, unsigned size) { return get_text("driver", text, size); }
int nvmlSystemGetCudaDriverVersion(int *version) { *version = get("cuda_driver"); return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = 1 + get("neighbour_listed");
    return sessions ? SUCCESS : UNINITIALIZED;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device *device) {
    if (index > get("neighbour_listed")) return INVALID_ARGUMENT;
    *device = NEIGHBOUR;
    return index < get("neighbour_listed") ? SUCCESS : get_handle(1, device);
}

int nvmlSystemGetConfComputeState(unsigned environment_feature_devtools[3]) {
    environment_feature_devtools[1] = get("confidential_computing");
    return get("confidential_computing_error");
}

int nvmlDeviceGetNumaNodeId(Device device, unsigned *node) {
    TRY(check(device));
    *node = get("numa_node");
    return *node ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetMaxMigDeviceCount(Device device, unsigned *count) {
    *count = get("mig") ? 7 : 0;
    return check(device);
}

int nvmlDeviceGetMigDeviceHandleByIndex(Device device, unsigned index, Device *instance) {
    TRY(check(device));
    *instance = index ? SECOND_MIG_INSTANCE : FIRST_MIG_INSTANCE;
    return index == 0 || index == 2 ? SUCCESS : NOT_FOUND;
}

int nvmlDeviceGetHandleByUUID(const char *requested_uuid, Device *device) {
    char uuid[96];
    get_text("neighbour_uuid", uuid, sizeof uuid);
    *device = NEIGHBOUR;
    if (!strcmp(requested_uuid, uuid)) return SUCCESS;
    get_text("uuid", uuid, sizeof uuid);
    return get_handle(!strcmp(requested_uuid, uuid), device);
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *bus_id, Device *device) {
    unsigned domain, bus, slot;
    if (sscanf(bus_id, "%x:%x:%x", &domain, &bus, &slot) != 3) return INVALID_ARGUMENT;
    if (bus == NEIGHBOUR_BUS) {
        *device = NEIGHBOUR;
        return SUCCESS;
    }
    return get_handle(domain == 0 && bus == PCI_BUS && slot == 0, device);
}

int nvmlDeviceGetPciInfo_v3(Device device, PciInfo *info) {
    *info = (PciInfo){.legacy = "0000:3B:00.0", .bus = PCI_BUS, .bus_id = "00000000:3B:00.0"};
    if (device != NEIGHBOUR) return check(device);
    *info = (PciInfo){.legacy = "0000:1A:00.0", .bus = NEIGHBOUR_BUS, .bus_id = "00000000:1A:00.0"};
    return SUCCESS;
}

#define TEXT_GETTER(function, name) \
    int function(Device device, char *text, unsigned size) { get_text(name, text, size); return check(device); }
TEXT_GETTER(nvmlDeviceGetVbiosVersion, "vbios")

int nvmlDeviceGetName(Device device, char *text, unsigned size) {
    get_text(device == NEIGHBOUR ? "neighbour_name" : "name", text, size);
    return device == NEIGHBOUR ? SUCCESS : check(device);
}

int nvmlDeviceGetUUID(Device device, char *text, unsigned size) {
    if (device == FIRST_MIG_INSTANCE) return get_text("first_mig_uuid", text, size);
    if (device == SECOND_MIG_INSTANCE) return get_text("second_mig_uuid", text, size);
    get_text(device == NEIGHBOUR ? "neighbour_uuid" : "uuid", text, size);
    return device == NEIGHBOUR ? SUCCESS : check(device);
}

/* Readings */

#define GETTER(function, name) \
    int function(Device device, unsigned *value) { *value = get(name); return check(device); }
GETTER(nvmlDeviceGetPersistenceMode, "persistence")
GETTER(nvmlDeviceGetComputeMode, "compute_mode")
GETTER(nvmlDeviceGetPowerUsage, "power_mw")

/* A value of 0 means that this GPU does not have it. */
static int get_supported(Device device, const char *name, unsigned *value) {
    TRY(check(device));
    *value = get(name);
    return *value ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetPowerManagementLimit(Device device, unsigned *mw) {
    return get_supported(device, "power_limit_mw", mw);
}

int nvmlDeviceGetPowerManagementDefaultLimit(Device device, unsigned *mw) {
    return get_supported(device, "default_power_limit_mw", mw);
}

int nvmlDeviceGetEnforcedPowerLimit(Device device, unsigned *mw) {
    return get_supported(device, get("out_of_band_limit_mw") ? "out_of_band_limit_mw" : "power_limit_mw", mw);
}

static int is_busy(void) { return get("compute_processes") > 0 || is_flag_set("busy"); }

int nvmlDeviceGetMemoryInfo(Device device, uint64_t total_free_used[3]) {
    total_free_used[0] = total_free_used[1] = (uint64_t)get("memory_mib") << 20;
    TRY(check(device));
    return get("memory_mib") ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetMigMode(Device device, unsigned *current, unsigned *pending) {
    TRY(check(device));
    *current = *pending = get("mig");
    return get("geforce") ? NOT_SUPPORTED : SUCCESS;
}

int nvmlDeviceGetTemperature(Device device, int sensor, unsigned *celsius) {
    if (get("temperature_delay_ms")) usleep(1000 * get("temperature_delay_ms"));
    *celsius = get("temperature_c");
    return check(device);
}

int nvmlDeviceGetUtilizationRates(Device device, unsigned gpu_memory[2]) {
    TRY(check(device));
    gpu_memory[0] = get("utilisation_percent");
    return get("mig") ? NOT_SUPPORTED : SUCCESS;
}

int nvmlDeviceGetCurrentClocksThrottleReasons(Device device, uint64_t *reasons) {
    *reasons = get("event_reasons");
    return check(device);
}

int nvmlDeviceGetCurrentClocksEventReasons(Device device, uint64_t *reasons) {
    return get("old_names") ? FUNCTION_NOT_FOUND : nvmlDeviceGetCurrentClocksThrottleReasons(device, reasons);
}

int nvmlDeviceGetFieldValues(Device device, int count, Field *fields) {
    for (Field *field = fields; field < fields + count; field++) {
        field->result = field->id == POWER_INSTANT && !get("geforce") ? SUCCESS : NOT_SUPPORTED;
        field->type = 1; /* unsigned int */
        field->value = field->result == SUCCESS ? get("power_instant_mw") : 0;
    }
    return check(device);
}

int nvmlDeviceGetSupportedPerformanceStates(Device device, unsigned *states, unsigned size_bytes) {
    for (unsigned i = 0; i < size_bytes / sizeof *states; i++)
        states[i] = i < get("performance_states") ? i : PSTATE_UNKNOWN;
    return check(device);
}

static int check_capacity(unsigned needed, unsigned *count) {
    unsigned capacity = *count;
    *count = needed;
    return capacity < needed ? INSUFFICIENT_SIZE : SUCCESS;
}

static int list_processes(Device device, unsigned process_count, unsigned first_pid, unsigned *count, Process *processes) {
    TRY(check(device));
    if (get("mig")) return NO_PERMISSION;
    TRY(check_capacity(process_count, count));
    for (unsigned i = 0; i < *count; i++) processes[i] = (Process){.pid = first_pid + i, .memory_bytes = 1 << 29};
    return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Device device, unsigned *count, Process *processes) {
    return list_processes(device, get("compute_processes") + is_flag_set("context"), 4000, count, processes);
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(Device device, unsigned *count, Process *processes) {
    return list_processes(device, get("graphics_processes"), 3000, count, processes);
}

/* Clocks */

static int is_memory_clock(unsigned mhz) { return mhz == get("max_memory_mhz") || mhz == get("min_memory_mhz"); }

static int is_sm_clock(unsigned mhz) {
    return mhz >= get("min_sm_mhz") && mhz <= get("max_sm_mhz") && (get("max_sm_mhz") - mhz) % CLOCK_STEP_MHZ == 0;
}

int nvmlDeviceGetSupportedMemoryClocks(Device device, unsigned *count, unsigned *mhz) {
    TRY(check(device));
    if (!get("max_memory_mhz")) return NOT_SUPPORTED;
    TRY(check_capacity(2, count));
    mhz[0] = get("max_memory_mhz");
    mhz[1] = get("min_memory_mhz");
    return SUCCESS;
}

int nvmlDeviceGetSupportedGraphicsClocks(Device device, unsigned memory_mhz, unsigned *count, unsigned *mhz) {
    TRY(check(device));
    if (!is_memory_clock(memory_mhz)) return NOT_FOUND;
    unsigned max_mhz = get("max_sm_mhz");
    TRY(check_capacity((max_mhz - get("min_sm_mhz")) / CLOCK_STEP_MHZ + 1, count));
    for (unsigned i = 0; i < *count; i++) mhz[i] = max_mhz - i * CLOCK_STEP_MHZ;
    return SUCCESS;
}

int nvmlDeviceGetMaxClockInfo(Device device, int type, unsigned *mhz) {
    return get_supported(device, type == MEMORY_CLOCK ? "max_memory_mhz" : "max_sm_mhz", mhz);
}

static const char *get_sm_clock_name(void) {
    if (get("locked_mhz")) return "locked_mhz";
    if (!is_busy()) return get("idle_sm_mhz") ? "idle_sm_mhz" : "min_sm_mhz";
    return get("auto_boost") && get("boost_sm_mhz") ? "boost_sm_mhz" : "app_sm_mhz";
}

int nvmlDeviceGetClockInfo(Device device, int type, unsigned *mhz) {
    return get_supported(device, type == MEMORY_CLOCK ? "app_memory_mhz" : get_sm_clock_name(), mhz);
}

int nvmlDeviceGetApplicationsClock(Device device, int type, unsigned *mhz) {
    TRY(get_supported(device, type == MEMORY_CLOCK ? "app_memory_mhz" : "app_sm_mhz", mhz));
    return get("app_clocks_error");
}

int nvmlDeviceGetDefaultApplicationsClock(Device device, int type, unsigned *mhz) {
    TRY(get_supported(device, type == MEMORY_CLOCK ? "max_memory_mhz" : "default_app_sm_mhz", mhz));
    return get("app_clocks_error");
}

/* Setters. Every call is logged, refused or not. */

static int begin_setter(Device device, const char *format, unsigned first, unsigned second) {
    char line[64];
    int length = snprintf(line, sizeof line, format, first, second);
    int log = open_state("setter_calls", O_WRONLY | O_APPEND);
    if (write(log, line, length) != length) abort();
    close(log);
    while (get("setters_paused")) usleep(2000);
    TRY(check(device));
    return get("setter_error");
}

int nvmlDeviceSetPersistenceMode(Device device, unsigned mode) {
    TRY(begin_setter(device, "SetPersistenceMode %u\n", mode, 0));
    if (get("setters_ignored")) return SUCCESS;
    put("persistence", mode);
    if (!mode) handle_generation++; /* as on GPUs with NUMA memory of their own */
    return SUCCESS;
}

int nvmlDeviceSetApplicationsClocks(Device device, unsigned memory_mhz, unsigned sm_mhz) {
    TRY(begin_setter(device, "SetApplicationsClocks %u %u\n", memory_mhz, sm_mhz));
    TRY(get("app_clocks_error"));
    if (!is_memory_clock(memory_mhz) || !is_sm_clock(sm_mhz)) return INVALID_ARGUMENT;
    if (get("setters_ignored")) return SUCCESS;
    put("app_memory_mhz", memory_mhz);
    put("app_sm_mhz", sm_mhz);
    put("auto_boost", 0);
    return SUCCESS;
}

int nvmlDeviceResetApplicationsClocks(Device device) {
    TRY(begin_setter(device, "ResetApplicationsClocks\n", 0, 0));
    TRY(get("app_clocks_error"));
    if (!get("setters_ignored") && !get("resets_ignored")) reset_app_clocks();
    return SUCCESS;
}

int nvmlDeviceSetGpuLockedClocks(Device device, unsigned min_mhz, unsigned max_mhz) {
    TRY(begin_setter(device, "SetGpuLockedClocks %u %u\n", min_mhz, max_mhz));
    if (min_mhz > max_mhz) return INVALID_ARGUMENT;
    if (!get("setters_ignored")) put("locked_mhz", max_mhz);
    return SUCCESS;
}

int nvmlDeviceResetGpuLockedClocks(Device device) {
    TRY(begin_setter(device, "ResetGpuLockedClocks\n", 0, 0));
    if (!get("setters_ignored") && !get("resets_ignored")) put("locked_mhz", 0);
    return SUCCESS;
}
