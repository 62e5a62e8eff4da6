"""Reading, measuring and preprocessing the images, clips and other items of chats."""
