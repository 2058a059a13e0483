/* A client library for the tests of the guard on C libraries. Each function returns 0 or an errno. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <pthread.h>
#include <spawn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

static int get_error(long result) { return result < 0 ? errno : 0; }

static struct sockaddr_in make_address(int port) {
    return (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

int connect_to(int port) {
    struct sockaddr_in address = make_address(port);
    int fd = socket(AF_INET, SOCK_STREAM, 0), error = get_error(connect(fd, (void *)&address, sizeof address));
    close(fd);
    return error;
}

static void *run_connect(void *port) { return (void *)(intptr_t)connect_to((int)(intptr_t)port); }

static int run_in_thread(void *(*function)(void *), void *argument) {
    pthread_t thread;
    void *error;
    pthread_create(&thread, NULL, function, argument);
    pthread_join(thread, &error);
    return (int)(intptr_t)error;
}

int connect_from_thread(int port) { return run_in_thread(run_connect, (void *)(intptr_t)port); }

int send_datagram(int port) {
    struct sockaddr_in address = make_address(port);
    int fd = socket(AF_INET, SOCK_DGRAM, 0), error = get_error(sendto(fd, "x", 1, 0, (void *)&address, sizeof address));
    close(fd);
    return error;
}

int send_byte(int fd) { return get_error(send(fd, "x", 1, 0)); }

ssize_t (*write_function)(int, const void *, size_t) = write;
int write_through_pointer(int fd) { return get_error(write_function(fd, "x", 1)); }

int look_up(const char *name) {
    struct addrinfo *result;
    if (getaddrinfo(name, "80", NULL, &result)) return ENOENT;
    freeaddrinfo(result);
    return 0;
}

int touch_with_system(void) { return get_error(system("touch started")); }

int touch_with_spawn(void) {
    pid_t child;
    int error = posix_spawnp(&child, "touch", NULL, NULL, (char *[]){"touch", "started", NULL}, environ);
    return error ? error : get_error(waitpid(child, NULL, 0));
}

int touch_with_vfork(void) {
    pid_t child = vfork();
    if (!child) _exit(execvp("touch", (char *[]){"touch", "started", NULL}));
    return get_error(child < 0 ? child : waitpid(child, NULL, 0));
}

int overwrite_file(const char *path) {
    FILE *file = fopen(path, "w");
    return file ? fclose(file) : errno;
}

static void *run_overwrite(void *path) { return (void *)(intptr_t)overwrite_file(path); }

int overwrite_from_thread(char *path) { return run_in_thread(run_overwrite, path); }

int use_temporary_file(void) {
    char path[] = "scratch-XXXXXX";
    int fd = mkstemp(path), error = get_error(write(fd, "x", 1));
    close(fd);
    return error ? error : get_error(unlink(path));
}

int connect_from_plugin(const char *path, int port) {
    int (*function)(int) = dlsym(dlopen(path, RTLD_LAZY), "connect_from_thread");
    return function(port);
}

/* Only a search that starts from this library finds it. */
int find_own_symbol(void) { return dlsym(RTLD_DEFAULT, "find_own_symbol") ? 0 : ENOENT; }

void *get_connect_address(void) { return (void *)connect; }
