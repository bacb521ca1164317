//! Probes on PyTorch's matrix operators, which read the operands' sizes and take no stack.

use aya_ebpf::bindings::pt_regs;
use aya_ebpf::helpers::generated::bpf_get_attach_cookie;
use gpufl_abi::ring::Content;
use gpufl_abi::torch::{
    ABSENT, MAX_ARGUMENTS, MAX_RANK, Operands, OperandsBlob, OperatorCookie, Tensor,
};

use crate::arch::Probe;
use crate::memory::{self, at_most};
use crate::{output, task};

/// Where `c10::TensorImpl` has its storage, which a sparse tensor lacks.
const STORAGE_OFFSET: u64 = 16;
/// Where it has the fields below in PyTorch 2.13. In 2.10 and 2.11 they are one word further on.
const FIELDS_OFFSET: u64 = 56;

/// As words: the rank, five sizes, five strides, the storage offset, the number of elements, and
/// then the dtype in two bytes, the device in two, and whether there is a device.
const FIELD_WORDS: usize = 14;
const ELEMENTS: usize = 12;
const DTYPE_AND_DEVICE: usize = 13;

/// An operator's entry. Its [`OperatorCookie`] says which. A call whose operands cannot be read is
/// still sent, so that its kernels do not get the shape of the call before it.
#[inline(always)]
pub fn entry(context: *mut pt_regs) -> Option<()> {
    // SAFETY: the helper takes the program's context.
    let cookie: OperatorCookie = bytemuck::cast(unsafe { bpf_get_attach_cookie(context.cast()) });
    let mut record = OperandsBlob::default();
    let OperandsBlob { blob, operands } = &mut record;
    (task::identify(&mut blob.header) != 0).then_some(())?;
    (blob.header.content, blob.len) = (Content::Operands as u32, size_of::<Operands>() as u32);
    operands.operator = cookie.operator.into();

    let mut arguments = [0; MAX_ARGUMENTS];
    let is_whole = Probe::new(context).arguments(&mut arguments, cookie.flags[0] != ABSENT);
    let argument = |position: u8| {
        memory::volatile(&arguments[at_most::<{ MAX_ARGUMENTS - 1 }>(position.into())])
    };
    for index in 0..3 {
        if is_whole && index < cookie.tensors {
            let tensor = &mut operands.tensors[usize::from(index)];
            read_tensor(argument(cookie.first_tensor.wrapping_add(index)), tensor);
        }
        let position = cookie.lists[usize::from(index)];
        if position != ABSENT {
            let list = &mut operands.lists[usize::from(index)];
            read_list(argument(position), argument(position.wrapping_add(1)), list);
        }
    }
    operands.flags = (cookie.flags).map(|position| (argument(position) as u16).to_le_bytes());
    output::send_operands(&mut record);
    None
}

/// Reads the tensor at `address`, in whichever layout it fits.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn read_tensor(address: u64, tensor: *mut Tensor) -> u32 {
    let read = || {
        let tensor = memory::checked_mut(tensor)?;
        let inner = memory::user::<u64>(address)?;
        (memory::user::<u64>(inner.wrapping_add(STORAGE_OFFSET))? != 0).then_some(())?;
        let mut words = [0u64; FIELD_WORDS + 1];
        let from = inner.wrapping_add(FIELDS_OFFSET);
        // SAFETY: `words` has the size given.
        unsafe { memory::copy_user(words.as_mut_ptr().cast(), from, size_of_val(&words)) }
            .then_some(())?;
        decode(words.last_chunk()?, tensor).or_else(|| decode(words.first_chunk()?, tensor))
    };
    read().is_some().into()
}

/// Gives the tensor a rank only if its sizes multiply to its number of elements. In a layout other
/// than the expected one they will not.
#[inline(always)]
fn decode(fields: &[u64; FIELD_WORDS], tensor: &mut Tensor) -> Option<()> {
    let (rank, tail) = (fields[0], fields[DTYPE_AND_DEVICE]);
    ((1..=MAX_RANK as u64).contains(&rank) && (tail >> 32) as u8 == 1).then_some(())?;
    let mut product = 1u64;
    for axis in 0..MAX_RANK {
        let size = fields[1 + axis] as u32;
        let is_used = (axis as u64) < rank;
        tensor.sizes[axis] = if is_used { size } else { 0 };
        product = product.wrapping_mul(if is_used { size.into() } else { 1 });
    }
    (product == fields[ELEMENTS]).then(|| (tensor.rank, tensor.dtype) = (rank as u16, tail as u16))
}

/// Reads a `c10::ArrayRef` of one to three integers. A single one stands for every axis.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn read_list(address: u64, len: u64, list: *mut [u16; 3]) -> u32 {
    let Some(list) = memory::checked_mut(list).filter(|_| (1..=3).contains(&len)) else {
        return 0;
    };
    for (axis, value) in (0..).zip(list) {
        let item = address.wrapping_add(8 * (len - 1).min(axis));
        *value = memory::user::<u64>(item).map_or(0, |item| item.min(u16::MAX.into()) as u16);
    }
    0
}
