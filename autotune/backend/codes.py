"""What OpenCL's error codes mean for the person tuning."""

from autotune.errors import SpecError, suggest

REFUSALS = (-5, -54, -55)
"""The codes with which a launch is refused for its local size, before anything runs."""
CODES = {
    -2: ("CL_DEVICE_NOT_AVAILABLE", "the device is in exclusive use, or was lost and not reset"),
    -3: ("CL_COMPILER_NOT_AVAILABLE", "this driver takes only binaries"),
    -4: ("CL_MEM_OBJECT_ALLOCATION_FAILURE", "the buffers do not fit; use a smaller size"),
    -5: (
        "CL_OUT_OF_RESOURCES",
        "at the launch, the work group needs more registers or local memory than a compute unit "
        "has, so use a smaller one; in the event's status, the same (Mali reports it only there), "
        "or the kernel made a stray access, or a watchdog stopped it",
    ),
    -6: ("CL_OUT_OF_HOST_MEMORY", "the driver ran out of memory; some leak over many launches"),
    -7: ("CL_PROFILING_INFO_NOT_AVAILABLE", "the queue has no profiling, or the event is not done"),
    -10: ("CL_IMAGE_FORMAT_NOT_SUPPORTED", "this device has no image of that type and channels"),
    -11: ("CL_BUILD_PROGRAM_FAILURE", "the source does not compile; read the build log"),
    -13: ("CL_MISALIGNED_SUB_BUFFER_OFFSET", "a sub-buffer must start on the device's alignment"),
    -14: (
        "CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST",
        "an earlier command failed while it ran; the real code is in its event's status",
    ),
    -30: ("CL_INVALID_VALUE", "an argument of the call is out of range"),
    -34: ("CL_INVALID_CONTEXT", "the queue, kernel and buffers must share one context"),
    -36: ("CL_INVALID_COMMAND_QUEUE", "usually an earlier kernel faulted and the context is dead"),
    -38: ("CL_INVALID_MEM_OBJECT", "a scalar was passed for a pointer, or a buffer for an image"),
    -40: ("CL_INVALID_IMAGE_SIZE", "the image is wider or taller than the device allows"),
    -42: ("CL_INVALID_BINARY", "the binary is from another device or driver"),
    -43: ("CL_INVALID_BUILD_OPTIONS", "this driver does not know one of the compiler options"),
    -46: ("CL_INVALID_KERNEL_NAME", "the program has no kernel of that name"),
    -49: ("CL_INVALID_ARG_INDEX", "more arguments were given than the kernel has"),
    -50: ("CL_INVALID_ARG_VALUE", "data was given for a __local pointer, or none for a scalar"),
    -51: ("CL_INVALID_ARG_SIZE", "a scalar's type differs in size from the kernel's"),
    -52: ("CL_INVALID_KERNEL_ARGS", "fewer arguments were given than the kernel has"),
    -53: ("CL_INVALID_WORK_DIMENSION", "a launch has one to three dimensions"),
    -54: (
        "CL_INVALID_WORK_GROUP_SIZE",
        "the local size exceeds the kernel's own limit (often below the device's), does not "
        "divide the global size, or differs from reqd_work_group_size",
    ),
    -55: ("CL_INVALID_WORK_ITEM_SIZE", "one dimension of the local size exceeds its own limit"),
    -59: ("CL_INVALID_OPERATION", "the device lacks a feature that the call needs"),
    -61: ("CL_INVALID_BUFFER_SIZE", "a buffer is empty, or larger than one allocation may be"),
    -63: ("CL_INVALID_GLOBAL_WORK_SIZE", "the global size is zero or too large"),
    -1001: ("CL_PLATFORM_NOT_FOUND_KHR", "no OpenCL driver is installed, or none is registered"),
    -9999: ("NVIDIA's illegal access", "the kernel read or wrote outside its buffers"),
}


def explain(code: int) -> str:
    name, meaning = CODES.get(code, ("an error", "it is this vendor's own, or a rare one"))
    return f"{name} ({code}): {meaning}"


def code_of(text: str) -> int:
    """An error's number, from the number with or without its sign, or from its name."""
    names = {name.removeprefix("CL_"): code for code, (name, _) in CODES.items()}
    if text.removeprefix("-").isdecimal():
        return -abs(int(text))
    if (name := text.upper().removeprefix("CL_")) not in names:
        raise SpecError(f"'{text}' is no error that we know; {suggest(name, names)}")
    return names[name]
