/* DPU-MPI's way to find a host's DPU, whose address lies a fixed distance from the host's. */
#ifndef WEFTLINK_DPU_GET_IP_H
#define WEFTLINK_DPU_GET_IP_H

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <netinet/in.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/types.h>

/* The interface's IPv4 address plus the offset, in a string that the next call overwrites; or NULL. */
static inline char *offset_addr(const char *name, int offset) {
    static char text[INET_ADDRSTRLEN];
    struct ifaddrs *all = NULL, *it;
    char *found = NULL;
    if (name == NULL || getifaddrs(&all) != 0) all = NULL;
    for (it = all; it != NULL && found == NULL; it = it->ifa_next) {
        struct sockaddr_in address;
        if (it->ifa_addr == NULL || it->ifa_addr->sa_family != AF_INET || strcmp(it->ifa_name, name) != 0) continue;
        memcpy(&address, it->ifa_addr, sizeof address);
        address.sin_addr.s_addr = htonl(ntohl(address.sin_addr.s_addr) + (uint32_t)offset);
        if (inet_ntop(AF_INET, &address.sin_addr, text, sizeof text) != NULL) found = text;
    }
    if (all != NULL) freeifaddrs(all);
    if (found == NULL)
        fprintf(stderr, "offset_addr: no interface named %s has an IPv4 address; see `ip address`\n", name ? name : "NULL");
    return found;
}

#endif
