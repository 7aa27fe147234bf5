"""From a row's images and videos to what a model reads of them."""
