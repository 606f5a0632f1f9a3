//! Pools of pages.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;

use weftlink::kv::{Layout, Order, Pool};

use super::weftlink_kv_agent;
use crate::arguments::{array, bad, free, give, required, sized, text};
use crate::result::{Failed, boundary};
use crate::weftlink_result;

/// Pages that every peer of an agent can push to and pull from, by the pool's name.
pub struct weftlink_kv_pool(Pool);

/// The order of the tokens and the heads within a page.
pub type weftlink_kv_order = c_int;

/// `[head][token][bytes]`, which vLLM calls HND.
pub const WEFTLINK_KV_HEADS_FIRST: weftlink_kv_order = 0;
/// `[token][head][bytes]`, which vLLM calls NHD.
pub const WEFTLINK_KV_TOKENS_FIRST: weftlink_kv_order = 1;

/// The shape of a pool. With zeros after `page_bytes`, a page is just that many bytes. Two pools can
/// swap pages if they agree on the planes, the tokens, the bytes of one head's token, and the model's
/// heads. The heads that both hold are moved.
#[repr(C)]
pub struct weftlink_kv_layout {
    /// Set this to `sizeof(weftlink_kv_layout)`.
    pub size: usize,
    /// The number of layers.
    pub layers: usize,
    /// The number of pages in each.
    pub pages: usize,
    /// The bytes of one page, with all its planes.
    pub page_bytes: usize,
    /// The bytes from one page to the next, if they are padded or the layers are interleaved.
    pub page_stride: usize,
    /// The planes of a page, such as 2 for keys and values.
    pub planes: usize,
    /// The tokens of a page.
    pub tokens: usize,
    /// The first of the model's heads that a page holds.
    pub first_head: usize,
    /// How many it holds.
    pub heads: usize,
    /// How many the model has, if that is more.
    pub model_heads: usize,
    /// The order of the tokens and the heads.
    pub order: weftlink_kv_order,
    /// If it is not 0, a layer is `[plane][page]`, and not `[page][plane]`.
    pub planes_apart: c_int,
}

impl weftlink_kv_layout {
    fn read(&self) -> Result<Layout, Failed> {
        let order = match self.order {
            WEFTLINK_KV_HEADS_FIRST => Order::HeadsFirst,
            WEFTLINK_KV_TOKENS_FIRST => Order::TokensFirst,
            other => return Err(bad(format_args!("layout.order is {other}, which is no order"))),
        };
        let (heads, planes) = (self.heads.max(1), self.planes.max(1));
        let model_heads = if self.model_heads == 0 { heads } else { self.model_heads };
        let layout = Layout::new(self.layers, self.pages, self.page_bytes)
            .heads(self.first_head..self.first_head.saturating_add(heads), model_heads)
            .tokens(self.tokens.max(1), order);
        let layout = if self.planes_apart == 0 {
            layout.planes(planes)
        } else {
            layout.planes_apart(planes)
        };
        Ok(if self.page_stride == 0 { layout } else { layout.page_stride(self.page_stride) })
    }
}

/// # Safety
/// `pool` is null, or has been made and not freed.
pub(super) unsafe fn registered<'a>(pool: *const weftlink_kv_pool) -> Result<&'a Pool, Failed> {
    // SAFETY: the caller's promise.
    Ok(&unsafe { required("the pool", pool.cast_mut())?.as_ref() }.0)
}

/// Makes a pool of the program's memory. `layers` has the start of each layer, on the host or on a GPU.
/// That memory must stay valid until the pool has been freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_kv_pool_register(
    agent: *const weftlink_kv_agent,
    name: *const c_char,
    layout: *const weftlink_kv_layout,
    layers: *const *mut c_void,
    pool: *mut *mut weftlink_kv_pool,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call, and the layers until the pool is freed.
    boundary(|| unsafe {
        give(("pool", pool), null_mut(), || {
            let (agent, layout) =
                (weftlink_kv_agent::at(agent)?, sized("layout", layout)?.as_ref());
            let layers = array("layers", layers.cast::<*mut u8>(), layout.layers)?;
            let pool = agent.agent.register(text("name", name)?, &layout.read()?, layers)?;
            Ok(Box::into_raw(Box::new(weftlink_kv_pool(pool))))
        })
    })
}

/// Fails a pool's transfers, and frees it. When it returns, nothing touches the pool's memory. NULL is
/// ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_kv_pool_free(pool: *mut weftlink_kv_pool) -> weftlink_result {
    // SAFETY: it came from `weftlink_kv_pool_register`, and is not used again.
    boundary(|| unsafe { free(pool) })
}

/// Takes back the pages that peers were to use under this tag. It fails their transfers that have it,
/// refuses all later ones, and returns when none touches the pool.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_kv_revoke(
    pool: *const weftlink_kv_pool,
    tag: u64,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    boundary(|| Ok(unsafe { registered(pool) }?.revoke(tag)?))
}
