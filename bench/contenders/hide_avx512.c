/* Makes CPUID deny AVX-512 to the calling thread and to those that it starts, for libraries that have no switch. */
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

static const unsigned AVX512_IN_EBX = 0xdc230000, AVX512_IN_ECX = 0x5842, AVX512_AND_AMX_IN_EDX = 0x03c0010c;

static long allow_cpuid(int allowed) { return syscall(SYS_arch_prctl, ARCH_SET_CPUID, allowed); }

static void answer(int number, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    if (info->si_code != SI_KERNEL || *(unsigned short *)registers[REG_RIP] != 0xa20f) {
        signal(number, SIG_DFL); /* a real fault, which now happens again */
        return;
    }
    unsigned leaf = registers[REG_RAX], part = registers[REG_RCX], a, b, c, d;
    allow_cpuid(1);
    __cpuid_count(leaf, part, a, b, c, d);
    allow_cpuid(0);
    if (leaf == 7 && part == 0) b &= ~AVX512_IN_EBX, c &= ~AVX512_IN_ECX, d &= ~AVX512_AND_AMX_IN_EDX;
    registers[REG_RAX] = a, registers[REG_RBX] = b, registers[REG_RCX] = c, registers[REG_RDX] = d;
    registers[REG_RIP] += 2;
}

int hide_avx512(void) {
    struct sigaction action = {.sa_sigaction = answer, .sa_flags = SA_SIGINFO};
    return sigaction(SIGSEGV, &action, 0) || allow_cpuid(0);
}
