<annotation><size><width>32</width><height>32</height></size><object><name>blue</name><bndbox><xmin>11</xmin><ymin>14</ymin><xmax>23</xmax><ymax>28</ymax></bndbox></object></annotation>
