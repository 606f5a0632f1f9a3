fn main() {
    drop(weftlink::init());
}
