# A 64 KiB BIOS that enters long mode, calls one function, and collects the pages that it wrote.
# machine.py defines the symbols, and lays out the memory.
        .intel_syntax noprefix
        .code16
start:  cli
        lgdt    cs:[gdt_pointer - start]
        mov     eax, 0x40620            # CR4: PAE, OSFXSR, OSXMMEXCPT, OSXSAVE
        mov     cr4, eax
        mov     eax, ROOT_TABLE
        mov     cr3, eax
        mov     ecx, 0xC0000080         # EFER
        mov     eax, 0x100              # long mode
        xor     edx, edx
        wrmsr
        mov     eax, 0x80000033         # CR0: paging and protection
        mov     cr0, eax
        .byte   0x66, 0xEA              # a far jump
        .long   0xF0000 + long_mode - start
        .word   8

        .code64
long_mode:
        mov     eax, 0xD                # XCR0: every register file that the processor has
        xor     ecx, ecx
        cpuid
        xor     ecx, ecx
        xsetbv
        mov     rsp, STACK_TOP
        mov     rdi, [HEADER + 8]
        call    [HEADER]

        mov     rbx, [HEADER + 16]      # the first page table entry
        mov     rdi, [HEADER + 32]      # where each dirty page goes, after its entry
next:   mov     rsi, [rbx]
        test    rsi, 0x40
        jz      clean
        and     rsi, -4096
        mov     [rdi], rsi
        add     rdi, 8
        add     rsi, [HEADER + 40]      # where physical memory is mapped
        mov     ecx, 512
        rep     movsq
clean:  add     rbx, 8
        cmp     rbx, [HEADER + 24]
        jb      next
        mov     rsi, [HEADER + 32]
        sub     rdi, rsi
        xchg    bx, bx                  # stops in the debugger, which saves rdi bytes from rsi
        hlt

gdt:    .quad   0, 0x00209B0000000000
gdt_pointer:
        .word   15
        .long   0xF0000 + gdt - start

        .org    0xFFF0
        .byte   0xEA, 0, 0, 0, 0xF0     # the reset vector: jmp F000:0000
        .org    0x10000
