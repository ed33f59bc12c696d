/* A stand-in for libnvidia-ml.so.1. Each answer is the file $FAKE_NVML/<device>/<name>, where a device is `driver`,
 * a card (`0`) or a MIG slice (`0.3`). A missing file is NotSupported, `!15` is that error, and `hang` blocks until
 * the file changes. A device's file `all` does the same to every call on it. Where $FAKE_NVML cannot be set, compile
 * with -DFOLDER. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifndef FOLDER
#define FOLDER getenv("FAKE_NVML")
#endif

enum { OK, BAD_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, NO_DRIVER = 9, TIMEOUT = 10 };
enum { CARDS = 16, SLOTS = 8, TEXT = 96 };
typedef unsigned long long u64;
typedef struct { char name[16]; } Device;
typedef struct { char legacy[16]; unsigned numbers[5]; char bus_id[32]; } Pci;
typedef struct { unsigned pid; u64 memory; unsigned gpu_instance, compute_instance; } Process;
typedef struct { unsigned id, scope; long long time, latency; int type, result; u64 value; } Field;
typedef struct { Device *device; u64 type, data; unsigned gpu_instance, compute_instance; } Event;
typedef struct { unsigned char cluster[16]; unsigned status, clique; unsigned char state; } Fabric;
typedef struct { int file; char registered[CARDS]; } EventSet;

static char folder[1024];
static Device devices[CARDS][SLOTS + 1], driver = {"driver"};

#define TRY(call) do { int result = (call); if (result) return result; } while (0)

static int file(Device *device, const char *name, char *text) {
    char path[1200];
    snprintf(path, sizeof path, "%s/%s/%s", folder, device->name, name);
    for (;; usleep(5000)) {
        FILE *stream = fopen(path, "r");
        if (!stream) return NOT_SUPPORTED;
        text[fread(text, 1, TEXT - 1, stream)] = 0;
        fclose(stream);
        if (strcmp(text, "hang")) return text[0] == '!' ? atoi(text + 1) : OK;
    }
}

static int text_of(Device *device, const char *name, char *text) {
    if (device != &driver && (device < devices[0] || device > &devices[CARDS - 1][SLOTS])) return BAD_ARGUMENT;
    int result = file(device, "all", text);
    return result && result != NOT_SUPPORTED ? result : file(device, name, text);
}

static int wide(Device *device, const char *name, u64 *value) {
    char text[TEXT];
    TRY(text_of(device, name, text));
    *value = strtoull(text, NULL, 0);
    return OK;
}

static int number(Device *device, const char *name, unsigned *value) {
    u64 found;
    TRY(wide(device, name, &found));
    *value = found;
    return OK;
}

static const char *nth(const char *name, unsigned n) {
    static __thread char joined[64];
    snprintf(joined, sizeof joined, "%s%u", name, n);
    return joined;
}

static int string(Device *device, const char *name, char *out, unsigned size) {
    char text[TEXT];
    TRY(text_of(device, name, text));
    return snprintf(out, size, "%s", text) < (int)size ? OK : TOO_SMALL;
}

static unsigned card_of(Device *device) { return (device - devices[0]) / (SLOTS + 1); }

static int processes(Device *device, const char *name, unsigned *count, Process *out) {
    char text[TEXT], *rest = text;
    unsigned room = *count;
    int used;
    TRY(text_of(device, name, text));
    Process process = {0};
    for (*count = 0; sscanf(rest, "%u:%llu%n", &process.pid, &process.memory, &used) == 2; rest += used, ++*count)
        if (*count < room) out[*count] = process;
    return *count > room ? TOO_SMALL : OK;
}

int nvmlInitWithFlags(unsigned flags) {
    unsigned count;
    const char *named = FOLDER;
    if (!named) return NO_DRIVER;
    snprintf(folder, sizeof folder, "%s", named);
    for (int card = 0; card < CARDS; card++)
        for (int slot = 0; slot <= SLOTS; slot++)
            sprintf(devices[card][slot].name, slot ? "%d.%d" : "%d", card, slot - 1);
    return number(&driver, "count", &count);
}
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int result) { return "a fake error"; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { return string(&driver, "version", out, size); }
int nvmlDeviceGetCount_v2(unsigned *count) { return number(&driver, "count", count); }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device **out) {
    char text[TEXT];
    int result = text_of(devices[index], "handle", text);
    *out = devices[index];
    return result == NOT_SUPPORTED ? OK : result;
}
int nvmlDeviceGetMigDeviceHandleByIndex(Device *card, unsigned slot, Device **out) {
    char text[TEXT];
    *out = card + 1 + slot;
    return text_of(*out, "uuid", text) ? NOT_FOUND : OK;
}

#define NUMBER(call, name) int nvmlDeviceGet##call(Device *d, unsigned *out) { return number(d, name, out); }
NUMBER(MaxPcieLinkGeneration, "max_generation")
NUMBER(CurrPcieLinkGeneration, "generation")
NUMBER(MaxPcieLinkWidth, "max_width")
NUMBER(CurrPcieLinkWidth, "width")
NUMBER(NumaNodeId, "memory_numa")
NUMBER(MaxMigDeviceCount, "slots")
NUMBER(GpuInstanceId, "instance")
NUMBER(PerformanceState, "state")
NUMBER(UtilizationRates, "utilisation")
NUMBER(DisplayActive, "display")
NUMBER(PowerUsage, "power")
NUMBER(EnforcedPowerLimit, "power_limit")

#define WIDE(call, name) int nvmlDeviceGet##call(Device *d, u64 *out) { return wide(d, name, out); }
WIDE(TotalEnergyConsumption, "energy")
WIDE(CurrentClocksEventReasons, "reasons")
WIDE(CurrentClocksThrottleReasons, "old_reasons")

int nvmlDeviceGetTemperature(Device *d, unsigned sensor, unsigned *out) {
    return sensor ? BAD_ARGUMENT : number(d, "temperature", out);
}
int nvmlDeviceGetClockInfo(Device *d, unsigned kind, unsigned *out) { return number(d, nth("clock", kind), out); }
int nvmlDeviceGetMemoryInfo_v2(Device *d, u64 *version_total_reserved_free_used) {
    return wide(d, "used", version_total_reserved_free_used + 4);
}

#define PROCESSES(call, name) \
    int nvmlDeviceGet##call(Device *d, unsigned *count, Process *out) { return processes(d, name, count, out); }
PROCESSES(ComputeRunningProcesses_v3, "computing")
PROCESSES(ComputeRunningProcesses_v2, "computing_v2")
PROCESSES(GraphicsRunningProcesses_v3, "drawing")
PROCESSES(MPSComputeRunningProcesses_v3, "mps")

int nvmlDeviceGetUUID(Device *d, char *out, unsigned size) { return string(d, "uuid", out, size); }
int nvmlDeviceGetName(Device *d, char *out, unsigned size) { return string(d, "name", out, size); }
int nvmlDeviceGetPciInfo_v3(Device *d, Pci *out) { return string(d, "pci", out->bus_id, sizeof out->bus_id); }
int nvmlDeviceGetMemoryInfo(Device *d, u64 *total_free_used) {
    wide(d, "used_and_reserved", total_free_used + 2);
    return wide(d, "memory", total_free_used);
}
int nvmlDeviceGetMigMode(Device *d, unsigned *now, unsigned *pending) { return number(d, "mig", now); }
int nvmlDeviceGetSupportedEventTypes(Device *d, u64 *types) { return wide(d, "event_types", types); }
int nvmlDeviceGetNvLinkState(Device *d, unsigned link, unsigned *out) { return number(d, nth("link", link), out); }

int nvmlDeviceGetCudaComputeCapability(Device *d, unsigned *major, unsigned *minor) {
    TRY(number(d, "capability", major));
    *minor = *major % 10, *major /= 10;
    return OK;
}
int nvmlDeviceGetMemoryAffinity(Device *d, unsigned words, u64 *mask, unsigned scope) {
    return words && !scope ? wide(d, "affinity", mask) : BAD_ARGUMENT;
}
int nvmlDeviceGetNvLinkRemoteDeviceType(Device *d, unsigned link, unsigned *out) {
    return number(d, nth("far_type", link), out);
}
int nvmlDeviceGetNvLinkRemotePciInfo_v2(Device *d, unsigned link, Pci *out) {
    return string(d, nth("far_pci", link), out->bus_id, sizeof out->bus_id);
}
int nvmlDeviceGetTopologyCommonAncestor(Device *a, Device *b, unsigned *out) {
    return number(a, nth("ancestor", card_of(b)), out);
}
int nvmlDeviceGetP2PStatus(Device *a, Device *b, unsigned capability, unsigned *out) {
    return capability ? BAD_ARGUMENT : number(a, nth("p2p", card_of(b)), out);
}
int nvmlDeviceGetTotalEccErrors(Device *d, unsigned uncorrected, unsigned lifetime, u64 *out) {
    return wide(d, lifetime ? "lifetime_ecc" : uncorrected ? "ecc" : "corrected_ecc", out);
}
int nvmlDeviceGetRemappedRows(Device *d, unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *failed) {
    TRY(number(d, "remap_pending", pending));
    return number(d, "remap_failed", failed);
}
static int fabric(Device *d, const char *name, Fabric *out) {
    unsigned state;
    TRY(number(d, name, &state));
    out->state = state;
    number(d, "fabric_status", &out->status);
    number(d, "clique", &out->clique);
    char text[TEXT], *next = text;
    if (text_of(d, "cluster", text) == OK)
        for (int i = 0; i < 16; i++, next += 2) sscanf(next += *next == '-', "%2hhx", &out->cluster[i]);
    return OK;
}
int nvmlDeviceGetGpuFabricInfo(Device *d, Fabric *out) { return fabric(d, "old_fabric", out); }
int nvmlDeviceGetGpuFabricInfoV(Device *d, unsigned *version) {
    return *version ? fabric(d, "fabric", (Fabric *)(version + 1)) : BAD_ARGUMENT;
}
int nvmlDeviceGetFieldValues(Device *d, int count, Field *fields) {
    for (int i = 0; i < count; i++) fields[i].result = wide(d, nth("field", fields[i].id), &fields[i].value);
    return OK;
}

/* Events are appended to the file `events`, each as three numbers: card, Xid and MIG instance. Every set gets all
 * that come after it was made. */
int nvmlEventSetCreate(EventSet **out) {
    char path[1200];
    snprintf(path, sizeof path, "%s/events", folder);
    *out = calloc(1, sizeof **out);
    (*out)->file = open(path, O_RDWR | O_CLOEXEC); /* The telemetry benchmark gives a pipe, which nobody writes to. */
    lseek((*out)->file, 0, SEEK_END);
    return OK;
}
int nvmlDeviceRegisterEvents(Device *d, u64 types, EventSet *set) {
    u64 supported;
    TRY(wide(d, "event_types", &supported));
    if (types & ~supported) return NOT_SUPPORTED;
    set->registered[card_of(d)] = (types & 8) != 0;
    return OK;
}
int nvmlEventSetWait_v2(EventSet *set, Event *out, unsigned milliseconds) {
    unsigned event[3];
    for (unsigned waited = 0; read(set->file, event, sizeof event) < 1; waited += 10, usleep(10000))
        if (waited >= milliseconds) return TIMEOUT;
    *out = (Event){devices[event[0]], 8, event[1], event[2], event[2]};
    return set->registered[event[0]] ? OK : TIMEOUT;
}
