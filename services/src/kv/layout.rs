//! How a pool's bytes are arranged.

use std::ops::Range;

const MAX_LAYERS: usize = 1 << 16;

/// The order of the tokens and the heads within a page.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Order {
    /// `[head][token][bytes]`, which vLLM calls HND. Some heads of a page are one run of bytes.
    #[default]
    HeadsFirst,
    /// `[token][head][bytes]`, which vLLM calls NHD.
    TokensFirst,
}

/// The shape of a pool: layers of pages, each of which is `[plane][head][token][bytes]`.
///
/// Two pools can swap pages if they agree on the planes, the tokens, the bytes of one head's token,
/// and the model's number of heads. The heads that both hold are moved.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Layout {
    pub(super) layers: usize,
    pub(super) pages: usize,
    pub(super) page_bytes: usize,
    pub(super) page_stride: Option<usize>,
    pub(super) planes: usize,
    pub(super) planes_apart: bool,
    pub(super) tokens: usize,
    pub(super) heads: Range<usize>,
    pub(super) model_heads: usize,
    pub(super) order: Order,
}

/// The bytes from one to the next, along each axis of a layer.
pub(super) struct Strides {
    pub(super) plane: usize,
    pub(super) page: usize,
    pub(super) head: usize,
    pub(super) token: usize,
}

impl Layout {
    /// `layers` layers of `pages` pages. Until more is said, a page is just `page_bytes` bytes.
    pub fn new(layers: usize, pages: usize, page_bytes: usize) -> Self {
        Self {
            layers,
            pages,
            page_bytes,
            page_stride: None,
            planes: 1,
            planes_apart: false,
            tokens: 1,
            heads: 0..1,
            model_heads: 1,
            order: Order::default(),
        }
    }

    /// A page holds these of the model's `model_heads` heads.
    pub fn heads(self, heads: Range<usize>, model_heads: usize) -> Self {
        Self { heads, model_heads, ..self }
    }

    /// A page holds this many tokens, in this order with the heads.
    pub fn tokens(self, tokens: usize, order: Order) -> Self {
        Self { tokens, order, ..self }
    }

    /// A page has this many planes, such as 2 for keys and values. A layer is `[page][plane]`.
    pub fn planes(self, planes: usize) -> Self {
        Self { planes, planes_apart: false, ..self }
    }

    /// The same, for a layer that is `[plane][page]`.
    pub fn planes_apart(self, planes: usize) -> Self {
        Self { planes, planes_apart: true, ..self }
    }

    /// Pages start this many bytes after each other, because they are padded or because the layers
    /// are interleaved. What lies between them is never touched.
    pub fn page_stride(self, bytes: usize) -> Self {
        Self { page_stride: Some(bytes), ..self }
    }

    /// The bytes from the start of a layer's first page to the end of its last.
    pub fn layer_bytes(&self) -> usize {
        let count = self.pages.saturating_mul(self.pieces_of_page());
        let last = count.saturating_sub(1).saturating_mul(self.stride());
        last.saturating_add(self.piece_bytes())
    }

    /// In how many places a page lies.
    fn pieces_of_page(&self) -> usize {
        if self.planes_apart { self.planes.max(1) } else { 1 }
    }

    fn piece_bytes(&self) -> usize {
        self.page_bytes / self.pieces_of_page()
    }

    fn stride(&self) -> usize {
        self.page_stride.unwrap_or(self.piece_bytes())
    }

    /// The methods below are for a layout that has passed, and then none of their sums overflows.
    pub(super) fn check(&self) -> Result<(), String> {
        let Self { layers, pages, page_bytes, planes, tokens, ref heads, model_heads, .. } = *self;
        for (name, count, most) in [
            ("layers", layers, MAX_LAYERS),
            ("pages", pages, u32::MAX as usize),
            ("bytes in a page", page_bytes, isize::MAX as usize),
            ("planes", planes, page_bytes),
            ("tokens", tokens, page_bytes),
        ] {
            if !(1..=most).contains(&count) {
                return Err(format!("a layout has {count} {name}, but must have 1 to {most}"));
            }
        }
        if heads.is_empty() || heads.end > model_heads {
            return Err(format!(
                "a layout has the heads {heads:?}, but must have some of 0..{model_heads}"
            ));
        }
        if !page_bytes.is_multiple_of(planes.saturating_mul(tokens).saturating_mul(heads.len())) {
            return Err(format!(
                "a page of {page_bytes} bytes does not divide among {planes} planes, {tokens} \
                 tokens and {} heads; count the bytes of all of them",
                heads.len()
            ));
        }
        let (stride, least) = (self.stride(), self.piece_bytes());
        if stride < least {
            return Err(format!("a page stride of {stride} overlaps pages; give {least} or more"));
        }
        if self.layer_bytes().max(stride).saturating_mul(layers) > isize::MAX as usize {
            return Err(format!("{layers} layers of {pages} such pages do not fit any memory"));
        }
        Ok(())
    }

    /// The bytes of one token of one head, in one plane.
    pub(super) fn cell_bytes(&self) -> usize {
        self.page_bytes / self.planes / self.tokens / self.heads.len()
    }

    pub(super) fn strides(&self) -> Strides {
        let (cell, page) = (self.cell_bytes(), self.stride());
        let plane =
            if self.planes_apart { self.pages * page } else { self.page_bytes / self.planes };
        match self.order {
            Order::HeadsFirst => Strides { plane, page, head: self.tokens * cell, token: cell },
            Order::TokensFirst => {
                Strides { plane, page, head: cell, token: self.heads.len() * cell }
            }
        }
    }

    /// Where a page lies in its layer. It is in range.
    pub(super) fn runs_of(&self, page: u32) -> Vec<Range<usize>> {
        let start = |piece| (piece * self.pages + page as usize) * self.stride();
        (0..self.pieces_of_page()).map(|it| start(it)..start(it) + self.piece_bytes()).collect()
    }

    pub(super) fn check_pages(&self, pages: &[u32], pool: &str) -> Result<(), String> {
        let Some(page) = pages.iter().find(|&&page| page as usize >= self.pages) else {
            return Ok(());
        };
        Err(format!("page {page} is out of range: pool {pool:?} has 0 to {}", self.pages - 1))
    }

    pub(super) fn check_layers(
        &self,
        first: usize,
        count: usize,
        pool: &str,
    ) -> Result<(), String> {
        match first.saturating_add(count.saturating_sub(1)) {
            _ if count == 0 => Err("a transfer has no layers; give it one or more".to_owned()),
            last if last < self.layers => Ok(()),
            last => Err(format!(
                "layer {last} is out of range: pool {pool:?} has 0 to {}",
                self.layers - 1
            )),
        }
    }

    /// The heads that can move from this pool to another.
    pub(super) fn common_heads(&self, destination: &Self) -> Result<Range<usize>, String> {
        let facts = |it: &Self| {
            [
                ("planes in a page", it.planes),
                ("tokens in a page", it.tokens),
                ("heads in the model", it.model_heads),
                ("bytes for a token of one head", it.cell_bytes()),
            ]
        };
        let mut pairs = facts(self).into_iter().zip(facts(destination));
        if let Some(((name, ours), (_, theirs))) = pairs.find(|(ours, theirs)| ours != theirs) {
            return Err(format!(
                "the layouts do not agree: the source has {ours} {name}, and the destination \
                 {theirs}; give both the same"
            ));
        }
        let (ours, theirs) = (&self.heads, &destination.heads);
        let common = ours.start.max(theirs.start)..ours.end.min(theirs.end);
        if common.is_empty() {
            return Err(format!(
                "the source has the heads {ours:?}, and the destination {theirs:?}; \
                 choose a pool that shares some"
            ));
        }
        Ok(common)
    }
}
