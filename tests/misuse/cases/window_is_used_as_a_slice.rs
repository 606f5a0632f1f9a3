fn main() -> weftlink::Result<()> {
    let world = weftlink::init()?;
    let window = world.window(8)?;
    #[cfg(misuse)]
    let _ = window[0];
    #[cfg(misuse)]
    let _ = &*window;
    window.get(&mut [0u8; 8], 0, 0)
}
