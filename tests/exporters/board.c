/* Runs an exported self-test on QEMU's Cortex-M boards, and prints what model_run took: instructions and stack. */
#include <stdint.h>

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define PAINT 0xA5C3E187u
#define PAINTED_WORDS 2048

extern uint32_t stack_top[];
int main(void);

static volatile uint32_t *stack;
static uint32_t caller, ticks_per_million, started, layer_started, layer_ticks[1024];

static void semihost(uint32_t operation, const void *argument) {
    register uint32_t r0 __asm__("r0") = operation;
    register const void *r1 __asm__("r1") = argument;
    __asm__ volatile("bkpt 0xAB" : "+r"(r0) : "r"(r1) : "memory");
}

static void say(const char *key, uint32_t value) {
    char digits[12] = "          \n";
    for (int at = 9; at == 9 || value; value /= 10) digits[at--] = (char)('0' + value % 10);
    semihost(4, key);
    semihost(4, digits);
}

/* SysTick counts down from 2^24, once in 30 to 40 instructions. */
static uint32_t ticks(void) { return 0xFFFFFF - REGISTER(0xE000E018); }
static uint32_t instructions(uint32_t count) { return (uint32_t)((uint64_t)count * 1000000 / ticks_per_million); }

void after_layer(int layer) {
    uint32_t now = ticks();
    layer_ticks[layer % 1024] += now - layer_started;
    layer_started = now;
}

/* Paints the stack below its own frame. `top` is the stack pointer at the call of model_run. */
void before_run(uint32_t *top, uint32_t return_address) {
    stack = top, caller = return_address;
    for (int at = 32; at <= PAINTED_WORDS; at++) stack[-at] = PAINT;
    started = layer_started = ticks();
}

/* Returns the status, and above it where to return to. */
uint64_t after_run(uint32_t status) {
    uint32_t taken = ticks() - started, depth = PAINTED_WORDS;
    while (*(stack - depth) == PAINT) depth--;
    say("instructions", instructions(taken));
    say("stack", 4 * depth);
    for (int layer = 0; layer < 1024 && layer_ticks[layer]; layer++) say("layer", instructions(layer_ticks[layer]));
    return (uint64_t)caller << 32 | status;
}

/* It keeps no frame, so that any number of arguments pass through. */
__attribute__((naked)) void __wrap_model_run(void) {
    __asm__("push {r0-r3}\n add r0, sp, #16\n mov r1, lr\n bl before_run\n pop {r0-r3}\n"
            "bl __real_model_run\n bl after_run\n bx r1");
}

static void leave(uint32_t status) {
    say("wrapped", REGISTER(0xE000E010) >> 16 & 1);
    say("status", status);
    semihost(0x18, (const void *)0x20026);
}

static void fault(void) { leave(99); }

/* QEMU loads the data, and its memory starts as zeros. */
void reset(void) {
    uint32_t turns = 500000;
    REGISTER(0xE000ED88) = 0xF << 20; /* turns on floats and Helium */
    REGISTER(0xE000E014) = 0xFFFFFF;
    REGISTER(0xE000E018) = 0;
    REGISTER(0xE000E010) = 5;
    while (!REGISTER(0xE000E018)) continue;
    (void)REGISTER(0xE000E010);
    started = ticks();
    __asm__ volatile("1: subs %0, #1\n bne 1b" : "+l"(turns) : : "cc");
    ticks_per_million = ticks() - started;
    leave((uint32_t)main());
}

__attribute__((section(".vectors"), used)) static const uintptr_t vectors[] = {
    (uintptr_t)stack_top, (uintptr_t)reset, (uintptr_t)fault, (uintptr_t)fault};
