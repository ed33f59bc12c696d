/* A stand-in for libvulkan.so.1. $FAKE_VULKAN has two hex digits for each device: its PCI bus, or 00 for software. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct Chained { uint32_t kind; struct Chained *next; uint32_t domain, bus, device, function; } Chained;

int vkCreateInstance(Chained *request, void *allocator, char **instance) {
    *instance = getenv("FAKE_VULKAN");
    return request->kind == 1 && *instance ? 0 : -9;
}
int vkEnumeratePhysicalDevices(char *instance, uint32_t *count, char **devices) {
    *count = strlen(instance) / 2;
    for (uint32_t i = 0; devices && i < *count; i++) devices[i] = instance + 2 * i;
    return 0;
}
void vkGetPhysicalDeviceProperties2(char *device, Chained *properties) {
    unsigned bus;
    sscanf(device, "%2x", &bus);
    if (bus && properties->kind == 1000059001 && properties->next->kind == 1000212000)
        *properties->next = (Chained){1000212000, NULL, 0, bus, 0, 0};
}
