echo 3 > count.txt
